"""TRL's trainers with context parallelism. They take TRL's own arguments, and also `cp_degree` and
`cp_options`, as `ringspan.trainer.Trainer` does.

TRL's losses start from each token's log-prob, which it gets from one call of the model. We answer that call
from shards, and TRL's own code does the rest, alike on all ranks of a group.
"""

from ringspan.trl._dpo import DPOTrainer
from ringspan.trl._grpo import GRPOTrainer
from ringspan.trl._sft import SFTTrainer

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer"]
