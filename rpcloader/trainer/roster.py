"""All jobs on all nodes: which template each is forked from, and when one may be closed."""

from rpcloader.trainer.copies import Copies, Copy, Phase, Services
from rpcloader.trainer.job import Job
from rpcloader.trainer.link import Link
from rpcloader.wire import messages

_NOT_YET_BUILT = (Phase.WAITING, Phase.OPENING)


class Roster:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._jobs: dict[int, Copies] = {}
        self._links: dict[Link, None] = {}

    def open(self, job: Job) -> None:
        copies = self._jobs[job.crew.number] = Copies(job, self._services)
        for link in self._links:
            copies.add(link)
        self._advance_all()

    def close(self, job: Job) -> None:
        if copies := self._jobs.get(job.crew.number):
            copies.closing = True
            self._advance_all()

    def link_up(self, link: Link) -> None:
        self._links[link] = None
        for copies in self._jobs.values():
            if not copies.closing:
                copies.add(link)
        self._advance(link)

    def link_down(self, link: Link, reason: str) -> None:
        self._links.pop(link, None)
        for copies in self._jobs.values():
            copies.remove(link, reason)
        self._forget_closed()

    def handle(
        self, link: Link, report: messages.Opened | messages.OpenFailed | messages.JobLost
    ) -> None:
        copies = self._jobs.get(report.job)
        if copies is None or (copy := copies.by_link.get(link)) is None:
            return  # It crossed our Close.
        if isinstance(report, messages.JobLost):
            copies.lost(copy, report)
        elif copy.phase is not Phase.OPENING:
            raise messages.ProtocolError(f"job {report.job} was not being opened")
        elif isinstance(report, messages.Opened):
            copies.opened(copy, report)
        else:
            copies.failed(copy, report.failure)
        self._advance(link)

    def _advance_all(self) -> None:
        for link in self._links:
            self._advance(link)
        self._forget_closed()

    def _advance(self, link: Link) -> None:
        here = [(c, c.by_link[link]) for c in self._jobs.values() if link in c.by_link]
        for index, (copies, copy) in enumerate(here):
            if copy.phase is Phase.WAITING and not copies.closing:
                parent = _nearest_ancestor(copies.job, here[:index])
                copy.parent = parent[0].job if parent else None
                if parent is None or parent[1].phase not in _NOT_YET_BUILT:
                    copies.open(copy)
        parents = {c.parent for owner, c in here if c.phase in _NOT_YET_BUILT and not owner.closing}
        for copies, _ in here:
            if copies.closing and copies.job not in parents:
                copies.remove(link, "it was closed")
                link.send(messages.Close(copies.job.crew.number))
        self._forget_closed()

    def _forget_closed(self) -> None:
        for number, copies in list(self._jobs.items()):
            if copies.closing and not copies.by_link:
                del self._jobs[number]


def _nearest_ancestor(job: Job, earlier: list[tuple[Copies, Copy]]) -> tuple[Copies, Copy] | None:
    """The template that has most of this job's steps applied already."""
    ancestors = [
        (copies, copy)
        for copies, copy in earlier
        if copy.phase is not Phase.LEFT_OUT
        and not (copies.closing and copy.phase is Phase.WAITING)
        and not (job.isolated or copies.job.isolated)
        and job.steps[: len(copies.job.steps)] == copies.job.steps
    ]
    return max(ancestors, key=lambda ancestor: len(ancestor[0].job.steps), default=None)
