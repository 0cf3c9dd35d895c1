import numpy as np
import onnx
import pytest

from remask.bundle.bundle import GRAPH_FILE
from remask.loading.models import prepare_bundle
from remask.runtimes.onnx.cpu import OnnxCpuRuntime
from remask_export.onnx.attention import TILE_GROUPS
from tests import tiny
from tests.passes import LIMITS, batch_of, text_pass

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
BODIES = {
    "llama": ("Llama", {}),
    "llama-tied": ("Llama", {"tie_word_embeddings": True, "num_key_value_heads": 6}),
    "llama-biases": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3-rope": ("Llama", {"rope_parameters": {"rope_theta": 500.0, **LLAMA3}}),
    "linear-rope": ("Llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "qwen2-sharded": ("Qwen2", {"shard_size": "30KB"}),
    "qwen3": ("Qwen3", {"head_dim": 16}),
    "qwen3-yarn": ("Qwen3", {"head_dim": 16, "rope_parameters": {"rope_theta": 1e3, **YARN}}),
}


def cpu_runtime(bundle):
    return OnnxCpuRuntime(bundle, LIMITS, threads=1)


@pytest.mark.parametrize(("body", "overrides"), BODIES.values(), ids=BODIES)
def test_logits_match_transformers_in_a_ragged_batch_over_a_cache(tmp_path, body, overrides):
    model = tiny.write_checkpoint(tmp_path, body, **overrides)
    runtime = cpu_runtime(prepare_bundle(model))
    oracle = tiny.load_oracle(model)
    long, short = tiny.random_ids(90, 1), tiny.random_ids(12, 2)

    runtime.run(batch_of(text_pass(0, long[:80]), text_pass(0, short[:9])))
    logits = runtime.run(batch_of(text_pass(80, long[80:]), text_pass(9, short[9:])))

    expected = [tiny.oracle_logits(oracle, long)[80:], tiny.oracle_logits(oracle, short)[9:]]
    np.testing.assert_allclose(logits, np.concatenate(expected), atol=2e-4)


def test_int8_is_close_and_independent_of_its_neighbours(tiny_model, tiny_oracle):
    runtime = cpu_runtime(prepare_bundle(tiny_model, precision="int8"))
    ids = tiny.random_ids(40)
    one, other = (
        runtime.run(batch_of(text_pass(0, ids), text_pass(0, tiny.random_ids(40, seed))))[:40]
        for seed in (1, 2)
    )
    exact = tiny.oracle_logits(tiny_oracle, ids)
    assert 0 < np.linalg.norm(one - exact) / np.linalg.norm(exact) < 0.05
    np.testing.assert_array_equal(one, other)


def test_the_graph_has_the_form_that_tensorrt_needs(tiny_bundle):
    path = tiny_bundle.path / GRAPH_FILE
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    inputs, outputs = ({value.name for value in side} for side in (graph.input, graph.output))
    maker = {name: node for node in graph.node for name in node.output}

    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 24)]
    assert model.ir_version == 11
    assert inputs <= {name for node in graph.node for name in node.input}
    attentions = [node for node in graph.node if node.op_type == "Attention"]
    assert len(attentions) == TILE_GROUPS * tiny_bundle.architecture.layers
    for node in attentions:
        assert (len(node.input), len(node.output)) == (4, 1)
        for gather in (maker[name] for name in node.input[1:3]):
            write = maker[gather.input[0]]
            assert (gather.op_type, write.op_type) == ("Gather", "ScatterND")
            assert write.input[0] in inputs
            assert write.output[0] in outputs
