from pathlib import Path

import hydra
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from torch.utils.data import DataLoader
from witness import note, record

OmegaConf.register_new_resolver("twice", lambda number: 2 * number)
defaults = {
    "offset": 3,
    "scale": "${twice:${offset}}",
    "transform": {"_target_": "torch.nn.Hardtanh", "max_val": 200.0},
    "hydra": {"job": {"chdir": True}},
}
ConfigStore.instance().store("train", defaults)


class Rows:
    """Uses what Hydra keeps in its own globals: resolvers, the first folder and the job."""

    def __init__(self, config):
        self.config = config

    def __len__(self):
        return 48

    def __getitem__(self, index):
        base = int(Path(hydra.utils.to_absolute_path("base.txt")).read_text())
        value = base + note(index) * self.config.scale + len(HydraConfig.get().job.name)
        return hydra.utils.instantiate(self.config.transform)(torch.tensor(float(value)))


@hydra.main(config_name="train", version_base=None)
def main(config):
    torch.manual_seed(0)
    loader = DataLoader(Rows(config), 2, shuffle=True, num_workers=2)
    for _ in range(2):
        for batch in loader:
            record(batch)


Path("base.txt").write_text("7")
main()
