"""Tensors in and out, with the real torch and JAX."""

import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import nbreplay as nr
from helpers import assert_same, column, everything, refused, with_priorities
from nbreplay import kernels


@pytest.mark.parametrize("framework", [torch, jnp], ids=["torch", "jax"])
def test_tensors_are_accepted(framework):
    buffer = nr.ReplayBuffer(4)
    buffer.add(
        x=framework.asarray([[1.0, 2.0]]).T, half=framework.ones(1, dtype=framework.bfloat16)
    )
    assert_same(everything(buffer)["x"], np.array([[[1], [2]]], np.float32))
    assert_same(everything(buffer)["half"], np.ones((1, 1), ml_dtypes.bfloat16))

    buffer = with_priorities([1, 1])
    buffer.update_priorities(framework.asarray([0, 1]), framework.asarray([[1.0], [3.0]]))
    assert buffer.probabilities([0, 1]).tolist() == [0.25, 0.75]


def test_tensors_that_need_gradients_are_accepted():
    buffer, three = with_priorities([1, 1]), torch.ones(1, requires_grad=True) * 3
    buffer.update_priorities([0], three)
    buffer.update([0], x=three)
    assert buffer.probabilities([0]).tolist() == [0.75]
    assert column(buffer, "x") == [3, 1]
    kernels.update_priorities(buffer.state, torch.tensor([1]), three)
    assert buffer.probabilities([0]).tolist() == [0.5]


def test_a_tensor_off_the_cpu_is_refused():
    buffer = with_priorities([1])
    with refused(buffer, TypeError, "x: .* must be on the CPU, and this one is on meta"):
        buffer.add(x=torch.ones((), device="meta"))


def test_what_numpy_cannot_read_is_refused_by_name():
    for value in (torch.eye(2).to_sparse(), jax.random.key(0)):
        with pytest.raises(TypeError, match="x: expected an array"):
            nr.ReplayBuffer(4).add(x=value)


def test_to_torch_keeps_the_nesting_and_shares_the_memory():
    buffer = nr.ReplayBuffer(4)
    buffer.add(obs={"parts": (1.5, np.ones(2, ml_dtypes.bfloat16))}, done=True)
    batch = buffer.sample(1)
    tensors = nr.to_torch(batch)
    single, half = tensors["obs"]["parts"]
    assert (single.tolist(), half.tolist()) == ([1.5], [[1, 1]])
    assert (half.dtype, tensors["done"].dtype) == (torch.bfloat16, torch.bool)
    assert single.data_ptr() == batch["obs"]["parts"][0].ctypes.data
    assert nr.to_torch(batch, device="meta")["obs"]["parts"][1].is_meta


def test_to_torch_names_what_torch_cannot_hold():
    with pytest.raises(TypeError, match=r"obs\['name'\]: "):
        nr.to_torch({"obs": {"name": np.array(["a"])}})


def test_to_torch_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"nbreplay\[torch\]"):
        nr.to_torch({})
