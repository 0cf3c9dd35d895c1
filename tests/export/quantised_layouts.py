"""Quantises a checkpoint in each published layout, from that layout's description."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

BLOCK, GROUP = (16, 24), 16  # the tiny matrices end in partial blocks


def fp8(name, rows, columns, shape=lambda scales: scales):
    """`rows` and `columns` share a scale. None stands for all of them."""

    def quantise(weight):
        sizes = [size or whole for size, whole in zip((rows, columns), weight.shape, strict=True)]
        peaks = torch.nn.functional.max_pool2d(weight.abs()[None], sizes, ceil_mode=True)[0]
        spread = (peaks / 448).repeat_interleave(sizes[0], 0).repeat_interleave(sizes[1], 1)
        spread = spread[: len(weight), : weight.shape[1]]
        codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors = {"weight": codes, name: shape(peaks / 448), "input_scale": torch.tensor(0.1)}
        return tensors, codes.float() * spread

    return quantise


def four_bits(weight, shuffled=False, symmetric=False):
    """Codes [out, in], zero points and scales [out, groups], each input's group, and the values."""
    groups = torch.arange(weight.shape[1]) // GROUP
    groups = groups[torch.randperm(len(groups))] if shuffled else groups
    shape = len(weight), int(groups.max()) + 1
    scales = (weight.abs().max() / 7 * (0.5 + torch.rand(shape))).half()
    zeros = torch.full(shape, 8) if symmetric else torch.randint(0, 16, shape)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15).long()
    return (
        codes,
        zeros,
        scales,
        groups.int(),
        (codes - zeros[:, groups]) * scales.float()[:, groups],
    )


def pack(values, order=range(8)):
    """Eight consecutive values of a row in each int32."""
    eights = values.unflatten(1, (-1, 8))
    return sum(eights[..., source] << 4 * place for place, source in enumerate(order)).int()


def gptq(offset, shuffled):
    def quantise(weight):
        codes, zeros, scales, groups, values = four_bits(weight, shuffled)
        tensors = {"qweight": pack(codes).T, "qzeros": pack((zeros.T - offset) % 16)}
        return tensors | {
            "scales": scales.T,
            "g_idx": groups,
            "bias": torch.zeros(len(weight)),
        }, values

    return quantise


def awq(weight):
    (codes, zeros, scales, _, values), order = four_bits(weight), (0, 2, 4, 6, 1, 3, 5, 7)
    return {
        "qweight": pack(codes.T, order),
        "qzeros": pack(zeros.T, order),
        "scales": scales.T,
    }, values


def pack_quantized(symmetric):
    def quantise(weight):
        codes, zeros, scales, _, values = four_bits(weight, symmetric=symmetric)
        tensors = {"weight_packed": pack(codes), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor(weight.shape)
        return tensors | ({} if symmetric else {"weight_zero_point": pack(zeros.T).T}), values

    return quantise


def compressed(form, **scheme):
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


def compressed_fp8(strategy, **more):
    return compressed("float-quantized", type="float", num_bits=8, strategy=strategy, **more)


FOUR = {"bits": 4, "group_size": GROUP}
PACKED = compressed("pack-quantized", type="int", num_bits=4, strategy="group", group_size=GROUP)
LAYOUTS = {
    "fp8 blocks": (
        {"quant_method": "fp8", "weight_block_size": BLOCK},
        fp8("weight_scale_inv", *BLOCK),
    ),
    "fp8 tensor": ({"quant_method": "fp8"}, fp8("weight_scale", None, None, torch.squeeze)),
    "compressed tensor": (compressed_fp8("tensor"), fp8("weight_scale", None, None, torch.flatten)),
    "compressed channel": (compressed_fp8("channel"), fp8("weight_scale", 1, None)),
    "compressed block": (
        compressed_fp8("block", block_structure=BLOCK),
        fp8("weight_scale", *BLOCK),
    ),
    "modelopt tensor": ({"quant_algo": "FP8"}, fp8("weight_scale", None, None, torch.squeeze)),
    "modelopt channel": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        fp8("weight_scale", 1, None, torch.flatten),
    ),
    "modelopt block": (
        {"quant_algo": "FP8_PB_WO"},
        fp8("weight_scale", 128, 128, lambda scales: scales[:, None, :, None]),
    ),
    "gptq": ({"quant_method": "gptq", **FOUR}, gptq(1, shuffled=False)),
    "gptq v2 reordered": (
        {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "desc_act": True, **FOUR},
        gptq(0, shuffled=True),
    ),
    "awq": ({"quant_method": "awq", "version": "GEMM", **FOUR}, awq),
    "packed": (PACKED, pack_quantized(symmetric=False)),
    "packed symmetric": (PACKED, pack_quantized(symmetric=True)),
}


def write_quantised(source, parent, layout):
    """Returns its folder, and that of a plain checkpoint with its dequantised weights."""
    torch.manual_seed(0)
    (settings, quantise), quantised, plain = LAYOUTS[layout], {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if tensor.ndim == 2 and ".layers." in name and not name.endswith(".gate.weight"):
            own, plain[name] = quantise(tensor.float())
            quantised |= {name.removesuffix("weight") + k: t.contiguous() for k, t in own.items()}
        else:
            quantised[name] = plain[name] = tensor
    folders = [shutil.copytree(source, parent / name) for name in ("quantised", "plain")]
    for folder, tensors in zip(folders, (quantised, plain), strict=True):
        save_file(tensors, folder / "model.safetensors")
    if "quant_method" in settings:
        config = json.loads((source / "config.json").read_text()) | {
            "quantization_config": settings
        }
        (folders[0] / "config.json").write_text(json.dumps(config))
    else:
        (folders[0] / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return folders
