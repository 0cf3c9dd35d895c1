"""Every kernel in plain PyTorch. The `torch` runtime runs these on a CPU.

Each function takes the arguments of `run` in the kernel's own file, which describes them.
"""

import math
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from remask.bundle.precisions import FP8_MAX, MXFP4_VALUES
from remask.forward import MAX_DRAFT_WIDTH, ON_DEVICE
from remask.program.caches import PAGE_SIZE
from remask.program.ops import CLAMP_LIMIT, CLAMP_SLOPE
from remask.runtimes import noise
from remask.runtimes.kernels import arguments, results
from remask.runtimes.kernels.arguments import (
    Activations,
    CarryRecord,
    Epilogue,
    Form,
    RowInputs,
    StepInputs,
    Weights,
)
from remask.sampling import CANDIDATES, Action

_MAX_SCORES = 1 << 22  # attention scores of one head that are computed at once


def quantise(x: Tensor, form: Form, block: int = 0) -> Activations:
    """With a `block`, each run of that many values in a row has its own scale."""
    if Form.FP8 not in form:
        return Activations(x)
    parts = x.float().split(block or x.shape[1], 1)
    peaks = torch.stack([part.abs().amax(1) for part in parts], 1)
    scales = peaks.clamp(min=arguments.SMALLEST_PEAK) / FP8_MAX
    return Activations(x, to_fp8(x / by_column(scales, block, x.shape[1])), scales, block)


def by_column(scales: Tensor, block: int, width: int) -> Tensor:
    return scales.repeat_interleave(block, 1)[:, :width] if block else scales


def to_fp8(x: Tensor) -> Tensor:
    """PyTorch's own cast gives NaN beyond the range."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(arguments.FP8)


def norm(
    x: arguments.Pending, gains: Tensor | None, eps: float, form: Form
) -> tuple[Tensor, Activations]:
    total = x.computed()
    normed = functional.rms_norm(total.float(), total.shape[1:], eps=eps)
    if gains is not None:
        normed *= gains
    return total, quantise(normed.to(total.dtype), form)


def swiglu(gate_up: Tensor, form: Form, activation: str = "silu") -> Activations:
    gate, up = gate_up.float().chunk(2, -1)
    if activation == "clamped":
        gate, up = gate.clamp(max=CLAMP_LIMIT), up.clamp(-CLAMP_LIMIT, CLAMP_LIMIT) + 1
        opened = gate * (CLAMP_SLOPE * gate).sigmoid()
    elif activation == "gelu":
        opened = functional.gelu(gate, approximate="tanh")
    else:
        opened = functional.silu(gate)
    return quantise((opened * up).to(gate_up.dtype), form)


def rope(qkv: Tensor, given: arguments.Rope) -> None:
    weights, (keys, values, scales), inputs, writes = given
    count, (_, kv_heads, size) = int((inputs.slots >= 0).sum()), keys.shape
    kv_heads *= writes
    heads = qkv[:count].unflatten(1, (-1, size))
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)

    def rotated(x: Tensor, tables: tuple[Tensor, Tensor], gains: Tensor | None) -> Tensor:
        x = x.float()
        if gains is not None:
            x = functional.rms_norm(x, [size], gains.float(), weights.eps)
        cos, sin = (table[inputs.positions[:count], None] for table in tables)
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    if weights.value_norm:
        v = functional.rms_norm(v.float(), [size], eps=weights.eps)
    q.copy_(rotated(q, weights.query_tables, weights.query_gains))
    if not writes:
        return
    k = rotated(k, weights.key_tables, weights.key_gains)
    if scales is not None:
        k, v = k / scales[:, :1], v / scales[:, 1:]
    for cache, new in ((keys, k), (values, v)):
        cache[inputs.slots[:count]] = (
            to_fp8(new) if cache.dtype == arguments.FP8 else new.to(cache.dtype)
        )


def matmul(
    x: Activations,
    weights: Weights,
    epilogue: Epilogue,
    tiles: arguments.Tiles | None = None,
    out: Tensor | None = None,
) -> Activations:
    rows = x.operand.float()
    if x.scales is not None:
        rows = rows * by_column(x.scales, x.block, rows.shape[1])
    y = rows @ expanded(weights).T
    for term in (epilogue.bias, epilogue.addend):
        if term is not None:
            y += term
    y = y.to(epilogue.dtype)
    if epilogue.activation:
        inner = swiglu(y, Form.PLAIN, epilogue.activation).operand
        return quantise(inner, epilogue.form, arguments.GATED_BLOCK)
    if epilogue.rope:
        rope(y, epilogue.rope)
        y = y[:, : -2 * epilogue.rope.cache.keys[0].numel()]
    return Activations(y if out is None else out.copy_(y))


def nibbles(packed: Tensor) -> Tensor:
    return torch.cat([packed & 15, packed >> 4], 1)


def expanded(weights: Weights) -> Tensor:
    """One matrix in fp32."""
    weight, scales = weights
    if scales is None:
        return weight.float()
    if not weights.has_four_bits:
        return weight.float() * scales.T
    codes = nibbles(weight).unflatten(1, (len(scales), -1))
    words = scales.T[:, :, None]
    if scales.dtype == torch.uint8:
        values = torch.tensor(MXFP4_VALUES, device=codes.device)[codes.int()]
        return (values * (words.int() << 23).view(torch.float32)).flatten(1)
    return ((codes - (words & 15)) * (words & -16).view(torch.float32)).flatten(1)


def attention(
    queries: Tensor,
    cache: arguments.Cache,
    inputs: StepInputs,
    window: int,
    scale: float,
    arrivals: Tensor,
    result: Activations,
    sinks: Tensor | None = None,
) -> None:
    (keys, values, scales), at, first = cache, inputs.by_position, 0
    out, size = queries.new_zeros(result.operand.shape), keys.shape[2]
    q = queries[:, : out.shape[1]].unflatten(1, (-1, size)).transpose(0, 1).float()
    for count in at.tables[at.slots >= 0].unique_consecutive(return_counts=True)[1].tolist():
        own = torch.arange(first, first := first + count, device=q.device)
        oldest = max(int(at.window_ends[own].min()) - window + 1, 0) if window else 0
        slots = torch.arange(oldest, int(at.lengths[own[0]]), device=q.device)
        places = _in_pool(inputs.heap, at.tables[own[0]], slots)
        k, v = (each[places].float().transpose(0, 1)[None] for each in (keys, values))
        if scales is not None:
            k, v = k * scales[:, :1, None], v * scales[:, 1:, None]
        if sinks is not None:  # a last key and value of zeros, whose score is the sink
            k, v = (functional.pad(each, [0, 0, 0, 1]) for each in (k, v))
        for rows in own.split(max(_MAX_SCORES // len(slots), 1)):
            mask = _visible(at, rows, slots, window)
            if sinks is not None:
                scores = torch.where(mask, 0.0, -math.inf).expand(len(sinks), -1, -1)
                mask = torch.cat([scores, sinks[:, None, None].expand(-1, len(rows), 1)], 2)
            mixed = functional.scaled_dot_product_attention(
                q[None, :, rows], k, v, mask, scale=scale, enable_gqa=True
            )
            out[rows] = mixed[0].transpose(0, 1).flatten(1).to(out.dtype)
    form = Form.PLAIN if result.codes is None else Form.FP8
    forms = quantise(out, form, size).tensors
    for target, source in zip(result.tensors, forms, strict=True):
        if target is not None and source is not None:
            target.copy_(source)


def _visible(at: arguments.PositionInputs, rows: Tensor, slots: Tensor, window: int) -> Tensor:
    bits = at.high_bits[rows, None].long() << 32 | at.low_bits[rows, None].long() & 0xFFFFFFFF
    age = slots[-1] - slots
    visible = (slots < at.visible_until[rows, None]) | (bits >> age % 64 & 1).bool() & (age < 64)
    return visible & (slots > at.window_ends[rows, None] - window) if window else visible


def _in_pool(heap: Tensor, tables: Tensor, slots: Tensor) -> Tensor:
    """Where a sequence's `slots` lie in the pool, by the block table that starts at `tables`."""
    return heap[tables + slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE


def conv(x: Tensor, taps: Tensor, lanes: Tensor, inputs: StepInputs, out: Tensor) -> None:
    at, count = inputs.by_position, int((inputs.by_position.slots >= 0).sum())
    for lane, part in zip(lanes, x[:count].split(lanes.shape[2], 1), strict=True):
        lane[at.slots[:count], : part.shape[1]] = part
    earlier = at.positions[:count, None] + torch.arange(1 - taps.shape[2], 1, device=x.device)
    places = _in_pool(inputs.heap, at.tables[:count, None], earlier.clamp(min=0))
    history = torch.cat(list(lanes[:, places]), 2)[:, :, : x.shape[1]].float()
    out[:count] = (history.where(earlier[:, :, None] >= 0, 0) * taps[:, 0].T).sum(1)
    out[count:] = 0


def delta(
    x: Tensor, gates: Tensor, layer: arguments.DeltaLayer, inputs: StepInputs, out: Tensor
) -> None:
    (_, heads, key_size, value_size), taps = layer.matrices.shape, layer.taps[:, 0].float()
    given, keys = torch.cat([x, gates.to(x.dtype)], 1), (x.shape[1] - heads * value_size) // 2
    out.zero_()
    for first, count, source, start, target, fold in torch.stack(inputs.by_sequence, 1).tolist():
        if not count:
            continue
        history, replayed = taps.shape[1] - 1, int(inputs.by_position.positions[first]) - start
        rows = torch.cat([layer.logs[source, : history + replayed], given[first : first + count]])
        layer.logs[target, : len(rows) - (fold - start)] = rows[fold - start :]
        channels, b, a = rows.float().split([x.shape[1], heads, heads], 1)
        mixed = functional.silu((channels.unfold(0, history + 1, 1) * taps).sum(-1))
        qk = mixed[:, : 2 * keys].unflatten(1, (2, -1, key_size))
        qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        q, k = qk.repeat_interleave(heads // qk.shape[2], 2)[..., None].unbind(1)
        v, betas = mixed[:, 2 * keys :].view(-1, heads, 1, value_size), b[history:].sigmoid()
        alphas = (-layer.rates.exp() * functional.softplus(a[history:] + layer.bias)).exp()
        state = layer.matrices[source]
        for step in range(replayed + count):
            if step == fold - start:
                layer.matrices[target] = state
            state = state * alphas[step, :, None, None]
            change = betas[step, :, None, None] * (v[step] - k[step].mT @ state)
            state = state + k[step] * change
            if step >= replayed:
                out[first + step - replayed] = (q[step].mT @ state).flatten() * key_size**-0.5


def route(logits: Tensor, router: arguments.Router, slots: Tensor) -> tuple[Tensor, Tensor]:
    e = router.experts
    scores = logits.sigmoid() if e.sigmoid else logits.softmax(-1)
    ranks = scores if router.bias is None else scores + router.bias
    if e.groups > 1:
        grouped = ranks.unflatten(1, (e.groups, -1))
        best = grouped.topk(2).values.sum(-1).topk(e.chosen_groups).indices
        is_open = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, True)
        ranks = grouped.where(is_open[..., None], -1e30).flatten(1)
    ids = ranks.topk(e.chosen).indices
    shares = scores.gather(1, ids)
    if e.normalise:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    if router.gains is not None:
        shares = shares * router.gains[ids]
    return ids.where(slots[:, None] >= 0, e.count).int(), shares * e.scale


def experts(
    x: Tensor,
    routes: tuple[Tensor, Tensor],
    matrices: tuple[Weights, Weights],
    activation: str,
    out: Tensor,
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    (ids, shares), total = routes, torch.zeros_like(out, dtype=torch.float32)
    for expert in ids[ids < len(matrices[0].weight)].unique().tolist():
        gate_up, down = (Weights(w[expert], s if s is None else s[expert]) for w, s in matrices)
        rows, ranks = torch.where(ids == expert)
        first, second = (each if each is None else each[expert] for each in biases)
        gating = Epilogue(x.dtype, first, activation=activation, form=down.form)
        inner = matmul(quantise(x[rows], gate_up.form), gate_up, gating)
        outputs = matmul(inner, down, Epilogue(x.dtype, second)).operand
        total[rows] += outputs * shares[rows, ranks, None]
    out.copy_(total)


def sampling(logits: Tensor, by_row: RowInputs, heap: Tensor, table: Tensor) -> None:
    count = int(by_row.is_live.sum())
    logits, scores = logits[:count].float(), logits[:count].to(torch.float32, copy=True)
    for row, options in enumerate(zip(*(each[:count].tolist() for each in by_row), strict=True)):
        scores[row] = _score(logits[row], RowInputs(*options), heap)
    tokens, logprobs = scores.argmax(-1, keepdim=True), logits.log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs).sum(-1, keepdim=True)
    columns = [tokens, logprobs.gather(1, tokens), entropy, entropy]
    for values, size in ((logprobs, results.TOPS), (scores, CANDIDATES)):
        columns += reversed(functional.pad(values, [0, size], value=-math.inf).topk(size))
    table[:count, : results.COLUMNS] = torch.cat(columns, 1)


def _score(logits: Tensor, row: RowInputs, heap: Tensor) -> Tensor:
    """The fields of `row` are one row's numbers."""
    scores, tokens = logits.clone(), torch.arange(len(logits), device=logits.device)
    for start, size in (
        (row.history_starts, row.history_sizes),
        (row.draft_starts, row.draft_sizes),
    ):
        if size:
            seen, uses = heap[start : start + 2 * size].view(-1, 2).T
            x = logits[seen]
            x = torch.where(x > 0, x / row.repetition, x * row.repetition)
            scores[seen] = x - row.presence * (uses > 0) - row.frequency * uses
    if row.bias_sizes:
        biased, bits = heap[row.bias_starts :][: 2 * row.bias_sizes].view(-1, 2).T
        scores[biased] += bits.view(torch.float32)
    if row.bitmasks >= 0:
        scores[heap[row.bitmasks + tokens // 32] >> tokens % 32 & 1 == 0] = -math.inf
    scores[tokens == row.mask_ids] = -math.inf
    if not row.temperatures:
        return scores
    scores /= row.temperatures
    if row.min_p:
        scores[scores < scores.max() + math.log(row.min_p)] = -math.inf
    if row.top_k or row.top_p < 1:
        ranked = scores.sort(descending=True).values
        if row.top_k:
            ranked = ranked[ranked >= ranked[row.top_k - 1]] if ranked[0].isfinite() else ranked
        if row.top_p < 1:
            ranked = ranked[: int((ranked.softmax(0).cumsum(0) < row.top_p).sum()) + 1]
        scores[scores < ranked[-1]] = -math.inf
    hashed = noise.bits((int(row.multipliers), int(row.increments)), len(scores))
    return scores + torch.from_numpy(noise.gumbel(hashed)).to(scores)


def _records_of(inputs: StepInputs) -> Iterator[tuple[int, CarryRecord]]:
    """The record of each sequence that has one, with the sequence's first row of logits."""
    for row, start in enumerate(inputs.by_row.carries.tolist()):
        if start:
            yield row, CarryRecord(*inputs.heap[start : start + len(CarryRecord._fields)].tolist())


def resolve(inputs: StepInputs, texts: Tensor, vocab: int) -> None:
    at, by_row, heap = inputs.by_position, inputs.by_row, inputs.heap
    for row, r in _records_of(inputs):
        texts[r.text + r.upload_start :][: r.upload_size] = heap[r.upload :][: r.upload_size]
        own, rows = slice(r.first, r.first + r.positions), slice(row, row + r.rows)
        if r.slack:
            shift = int(texts[r.seat]) - r.last
            for field in (at.positions, at.window_ends, at.visible_until, at.lengths):
                field[own] += shift
            slots = at.lengths[own] - r.positions + torch.arange(r.positions, device=heap.device)
            inputs.groups[:, 0, own] = _in_pool(heap, inputs.groups[:, 1, own], slots)
            if r.noise:
                words = heap[r.noise + 2 * (r.slack + shift) :][: 2 * r.rows]
                by_row.multipliers[rows], by_row.increments[rows] = words[::2], words[1::2]

        wanted = r.first + (at.input_ids[own] == ON_DEVICE).nonzero()[:, 0]
        ids = texts[r.text + at.positions[wanted]]
        at.input_ids[wanted] = torch.where(ids < 0, by_row.mask_ids[row], ids).clamp(0, vocab - 1)
        if r.action == Action.REVEAL and len(wanted):
            masks = wanted[ids < 0][: r.rows]
            by_row.logit_indices[rows][: len(masks)] = masks - r.offset
            heap[by_row.carries[row] + CarryRecord._fields.index("rows")] = len(masks)
        if r.known:
            _extend_histories(inputs, texts, vocab, row, r)


def _extend_histories(
    inputs: StepInputs, texts: Tensor, vocab: int, first_row: int, r: CarryRecord
) -> None:
    by_row, heap = inputs.by_row, inputs.heap
    history = heap[by_row.history_starts[first_row] :][: 2 * by_row.history_sizes[first_row]]
    earlier = Counter(dict(history.view(-1, 2).tolist()))
    for row in range(first_row, first_row + r.rows):
        end = int(inputs.by_position.positions[by_row.logit_indices[row]]) + 1
        tokens = texts[r.text + r.known : r.text + end].clamp(0, vocab - 1).tolist()
        entries = [word for id_ in tokens for word in (id_, earlier[id_] + tokens.count(id_))]
        heap[by_row.draft_starts[row] :][: len(entries)] = heap.new_tensor(entries)
        by_row.draft_sizes[row] = len(tokens)


def accept(inputs: StepInputs, texts: Tensor, table: Tensor) -> None:
    for row, r in _records_of(inputs):
        indices, own = inputs.by_row.logit_indices[row:][: r.rows], table[row:][: r.rows]
        tokens, fed = own[:, 0].int(), inputs.by_position.input_ids[indices]
        places = inputs.by_position.positions[indices] + r.offset
        if r.action == Action.VERIFY:
            count = 1 + int((tokens[:-1] == fed[1:]).cumprod(0).sum())
            texts[r.text + places[:count]] = tokens[:count]
            texts[r.seat] = last = int(places[count - 1])
            own[:, results.INPUT], own[:, results.OUTCOME] = fed, _look_up(texts, r, last)
        elif r.action == Action.DRAFT:
            texts[r.text + places] = tokens
        else:
            ranks = -own[:, 2] if r.by_entropy else own[:, 1]
            threshold = torch.tensor(r.threshold, dtype=torch.int32).view(torch.float32).item()
            is_revealed = ranks > threshold
            is_revealed[ranks.argsort(descending=True, stable=True)[: r.quota]] = True
            texts[r.text + places] = torch.where(is_revealed, tokens, -1)
            own[:, results.OUTCOME] = is_revealed


def _look_up(texts: Tensor, r: CarryRecord, last: int) -> int:
    """Write the next draft after `last`, and return the length of its match."""
    ends = torch.arange(r.lookup_start, last if r.copies else 0, device=texts.device)
    length, end = 0, last
    while length < min(arguments.LONGEST_MATCH, last + 1):
        ends = ends[ends - length >= r.lookup_start]
        ends = ends[texts[r.text + ends - length] == texts[r.text + last - length]]
        if not len(ends):
            break
        length, end = length + 1, int(ends[-1])
    places = torch.arange(MAX_DRAFT_WIDTH, device=texts.device)
    draft = texts[r.text + end + 1 + places % (last - end)] if length else 0
    texts[r.text + last + 1 + places] = draft
    return length
