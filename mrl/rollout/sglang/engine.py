"""The SGLang engine: the leader talks to the servers, and all ranks send weights and restart what has failed."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mrl.config.sglang import SGLang
from mrl.errors import UserError
from mrl.models.sharded import ShardedModel
from mrl.rollout.engine import Engine, Pending
from mrl.rollout.reshard.broadcast import BroadcastRoute
from mrl.rollout.reshard.shared import SharedMemoryRoute
from mrl.rollout.sglang.fleet import Fleet
from mrl.rollout.sglang.generation import GroupGeneration
from mrl.rollout.sglang.pool import Call, Pool
from mrl.rollout.sglang.server import Server
from mrl.types import Metrics, Request, Sampling

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class SGLangEngine(Engine):
    works_in_background = True

    def __init__(
        self,
        model: ShardedModel,
        tokenizer: "PreTrainedTokenizerBase",
        options: SGLang,
        logs: Path,
        say: Callable[[str], None],
    ) -> None:
        """The servers start with the first `publish`."""
        self.world, self.options, self.say = model.world, options, say
        self.tokenizer, self.vocab = tokenizer, model.arch.vocab
        self.is_seeded = self.world.device.type == "cpu" if options.seeded is None else options.seeded
        self.fleet = Fleet(model, options, logs)
        self.pool = Pool(self.fleet.count * self.world.is_leader, self.fleet.keys, options.timeout_seconds)
        self.route: SharedMemoryRoute | BroadcastRoute
        if options.is_colocated:
            self.route = SharedMemoryRoute(model, self.pool, options.bucket_mib, self.fleet.neighbours)
        else:
            self.route = BroadcastRoute(model, self.pool, options.bucket_mib, options.timeout_seconds)
        self.version: int | None = None
        self.restarts = 0

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> list[Pending]:
        if sampling.fire:
            sampling = replace(sampling, fire=replace(sampling.fire, top_k=min(sampling.fire.top_k, self.vocab)))
        groups = (GroupGeneration(request, sampling, self.tokenizer, self.is_seeded) for request in requests)
        return list(map(self.pool.submit, groups)) if self.world.is_leader else []

    def wait(self, futures: Sequence[Pending], count: int) -> None:
        while not self.world.from_leader(lambda: self.pool.wait(futures, count)):
            assert self.version is not None
            self.publish(self.version)

    def publish(self, version: int) -> None:
        if self.version is None:
            self._start(range(self.fleet.count), patience=0)
            for index, problem in self._failures().items():
                raise self.fleet.error(index, problem)
        self.version = version
        while True:
            while failures := self._failures():
                self._restart(failures)
            if self._tell(self._begin) and self._send(version) and self._verify(version) and self._tell(self._end):
                return

    def release_memory(self) -> None:
        if self.options.is_colocated and not self._tell(lambda server: server.admin("/release_memory_occupation")):
            self.fleet.stop(self._failures())  # it may still hold its memory

    def _tell(self, call: Call) -> bool:
        """Whether all servers are well after it."""
        return self.world.from_leader(lambda: self.pool.on_each(call).result() or not self.pool.failures())

    async def _begin(self, server: Server) -> None:
        if self.options.is_colocated:
            await server.admin("/resume_memory_occupation", tags=["weights"])
        await server.begin_update()

    async def _end(self, server: Server) -> None:
        if self.options.is_colocated:  # only now, when the buckets are gone
            await server.admin("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
        await server.end_update()

    def _send(self, version: int) -> bool:
        self.route.send(version)
        return not self._failures()

    def _verify(self, version: int) -> bool:
        """SGLang reports success for names that it does not know, so a server's first sync is checked.

        Its weights are scrambled and sent again: whatever a sync does not write then has another checksum.
        """
        if self.world.from_leader(lambda: all(server.is_verified for server in self.pool.servers)):
            return True
        before: dict[int, dict[str, list[str]]] = {}

        async def scramble(server: Server) -> None:
            before[server.index] = await server.checksums()
            await server.admin("/weights_checker", action="reset_tensors")

        async def compare(server: Server) -> None:
            after = await server.checksums()
            if missed := [name for name, sums in before[server.index].items() if after[name] != sums]:
                raise UserError(
                    f"a weight sync leaves {len(missed)} tensors of the server at {server.url} unwritten, such as "
                    f"{missed[0]}; it must run the same model as model.path, unquantised"
                )
            server.is_verified = True

        if self._tell(scramble) and self._send(version):
            return self._tell(compare)
        return False

    def _start(self, engines: Collection[int], patience: float) -> None:
        urls, problems = self.fleet.start(engines)
        self.route.disconnect()
        for server in self.pool.servers:
            server.failure = problems.get(server.index, server.failure)

        async def connect(server: Server) -> None:
            if server.index in urls:
                await server.connect(urls[server.index], patience)

        self._tell(connect)

    def _failures(self) -> dict[int, str]:
        return self.world.from_leader(self.pool.failures)

    def _restart(self, failures: dict[int, str]) -> None:
        """Engines that fail together count as one restart."""
        index, problem = next(iter(failures.items()))
        if self.restarts == self.options.max_restarts:
            raise self.fleet.error(index, f"{problem}, after {self.restarts} restarts (rollout.sglang.max_restarts)")
        self.restarts += 1
        if self.world.is_leader:
            self.say(f"SGLang engine {index} failed: {problem}. Restart {self.restarts} of {self.options.max_restarts}")
        self._start(failures, patience=self.options.timeout_seconds)

    def metrics(self) -> Metrics:
        return {"engine_restarts": self.restarts}

    def close(self) -> None:
        self.pool.close()
        self.fleet.close()
