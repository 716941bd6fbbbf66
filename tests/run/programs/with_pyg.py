import torch
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.loader import DataLoader, NodeLoader
from torch_geometric.sampler import BaseSampler, SamplerOutput
from witness import note, record


class Graphs(InMemoryDataset):
    def __init__(self, graphs):
        super().__init__(transform=note)
        self.data, self.slices = self.collate(graphs)


class Seeds(BaseSampler):
    """NeighborSampler would need a compiled package."""

    def sample_from_edges(self, inputs, neg_sampling=None):
        raise NotImplementedError

    def sample_from_nodes(self, inputs):
        edges = torch.arange(len(note(inputs.node)))
        return SamplerOutput(inputs.node, edges, edges, None, metadata=(inputs.input_id, None))


ring = torch.tensor([[*range(8)], [*range(1, 8), 0]])
graphs = [Data(x=torch.arange(8.0)[:, None] + number, edge_index=ring) for number in range(8)]
torch.manual_seed(0)
for batch in DataLoader(Graphs(graphs), batch_size=2, shuffle=True, num_workers=2):
    record(batch.x, batch.edge_index, batch.batch)

options = {"batch_size": 2, "shuffle": True, "num_workers": 2, "persistent_workers": True}
loader = NodeLoader(graphs[1], Seeds(), torch.arange(8), filter_per_worker=False, **options)
for batch in [*loader, *loader]:
    record(batch.x, batch.n_id)
