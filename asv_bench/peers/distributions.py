"""Each library drawing a composite action, with its log-probability and the entropy."""

from asv_bench.benchmarks import distributions
from asv_bench.peers.timing import Call, Entry

BATCHES = (1, 256)


def _work(batch: int) -> str:
    return f"Distributions: sample + log-probability + entropy, batch {batch}"


def nbreplay(rows: int) -> Entry:
    return {_work(batch): distributions.policy_step(batch) for batch in BATCHES}


def _torch_step(batch: int) -> Call:
    import torch
    from torch.distributions import Categorical, Normal

    params = distributions.parameters(batch)
    mu, logvar = (torch.from_numpy(params["arm"][name]) for name in ("mu", "logvar"))
    logits = [torch.from_numpy(part["logits"]) for part in [params["button"], *params["switches"]]]

    def step() -> object:
        with torch.inference_mode():
            arm = Normal(mu, (0.5 * logvar).exp(), validate_args=False)
            drawn = [arm.sample()]
            log_proba, entropy = arm.log_prob(drawn[0]).sum(1), arm.entropy().sum(1)
            for each in logits:
                choice = Categorical(logits=each, validate_args=False)
                drawn.append(choice.sample())
                log_proba += choice.log_prob(drawn[-1])
                entropy += choice.entropy()
            return drawn, log_proba, entropy

    return step


def torch(rows: int) -> Entry:
    """It draws a class, which is less work than the soft one-hot row that nbreplay draws."""
    import torch

    torch.set_num_threads(1)
    return {_work(batch): _torch_step(batch) for batch in BATCHES}


CONTENDERS = {"nbreplay": nbreplay, "torch": torch}
