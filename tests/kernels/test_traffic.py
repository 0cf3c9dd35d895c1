"""The launches and bytes of one stream's step, at Nemotron-8B's shape."""

from importlib import import_module


def test_a_step_has_few_launches_and_four_bits_save_bytes(interpreted):
    traffic = import_module("benchmarks.traffic")  # it imports Triton
    batch = traffic.decoding_batch(1, 1, 200)
    ledgers = {
        form: traffic.count_torch(traffic.ShapedBundle("nemotron-8b", form), batch)
        for form in ("fp8", "bf16", "4-bit")
    }
    for ledger in ledgers.values():
        assert ledger.launches["matmul"] == 4 * 34 + 1
        assert ledger.launches.total() <= 280
    assert 8.5e9 < ledgers["fp8"].bytes.total() < 8.8e9
    assert 0.5 < ledgers["4-bit"].bytes.total() / ledgers["fp8"].bytes.total() < 0.65
