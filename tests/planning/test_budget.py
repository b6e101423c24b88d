"""What a plan's budget charges for its tables and its workers."""

import gc
import tracemalloc

import streamconv
from tests.support.megatron_runs import train


def test_shifting_norms_takes_nothing_from_the_workers():
    train(run="plain")
    train(run="shifted", layernorm_zero_centered_gamma=True)
    plain, shifted = streamconv.plan("plain"), streamconv.plan("shifted")
    assert any(tensor.is_computed for tensor in shifted.tensors)
    assert shifted.budget.needs.worker(1 << 20) == plain.budget.needs.worker(1 << 20)


def test_a_matrix_in_a_stack_of_experts_takes_a_few_hundred_bytes():
    def held_by_a_plan(experts):
        train(member="qwen3_moe", run=f"run-{experts}", num_experts=experts, num_layers=2, moe_layer_freq=[1, 1])
        streamconv.plan(f"run-{experts}")  # which fills the caches
        gc.collect()
        tracemalloc.start()
        plan = streamconv.plan(f"run-{experts}")
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert plan.files
        return held

    assert held_by_a_plan(68) - held_by_a_plan(4) < 800 * 2 * 3 * 64
