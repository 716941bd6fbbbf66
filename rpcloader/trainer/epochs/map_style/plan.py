"""What an epoch over a map-style dataset is given as it starts."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from rpcloader.net.messages import GeneratorState
from rpcloader.payload import requests
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.epochs.sampling import Seeding


@dataclass(frozen=True)
class MapPlan:
    """A loader's options as they stood when the epoch started, and what its seeds depend on."""

    base_seed: int
    epoch: int
    rank: int
    batched: bool
    persistent: bool
    # Whether the run began under state format 1 or 2, and goes on with that format's seeds.
    has_old_seeding: bool
    # With None, the kind of sampler decides how far ahead it is drawn.
    lookahead: int | None
    prefetch_factor: int | None
    in_order: bool
    timeout_s: float
    skip_errors: int
    # The loader's `len()`. A sampler may go on past it, into epochs that the loop has yet to begin.
    length: int | None
    # How far torch's workers would draw ahead.
    torch_lookahead: int


@dataclass
class VersionFindings:
    """What the nodes have shown of one version of a dataset, so that later epochs need not ask."""

    depends_on_worker: bool | None = None
    # The generators' states at the start of an epoch, and that epoch's base seed.
    generators: tuple[int, list[GeneratorState]] | None = None
    # The digests of the generators that the trainer has reseeded or drawn from, and then sent.
    changed_in_trainer: set[int] = field(default_factory=set)
    # The samples on which a node has agreed with a fork of the trainer, and the fields that vary
    # too much to be compared.
    checked: requests.Probe | None = None
    ignored_fields: set[str] = field(default_factory=set)
    # False if only the nodes can load samples, or if theirs are not meant to match the trainer's.
    trainer_can_load: bool = True


class DatasetVersion(Protocol):
    findings: VersionFindings
    length: int | None

    @property
    def sent_modules(self) -> Iterable[str]: ...

    def deploy(self, probe: requests.Probe, seeding: Seeding) -> Deployment: ...
