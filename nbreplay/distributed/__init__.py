"""One buffer over the memory of several machines, on the Ray that the caller has started."""

from nbreplay.distributed._actors import DeadShardError
from nbreplay.distributed._sharded import ShardedReplayBuffer

__all__ = ["DeadShardError", "ShardedReplayBuffer"]
