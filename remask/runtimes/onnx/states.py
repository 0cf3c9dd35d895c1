"""The graph's inputs for a batch's recurrent states, which remask_export/onnx/delta.py reads."""

from typing import Any

import numpy as np

from remask.forward import ForwardBatch


def state_indices(batch: ForwardBatch, taps: int, states: int) -> dict[str, np.ndarray]:
    table, history = batch.state_table(states), taps - 1
    replayed = batch.lengths - np.diff(batch.starts) - table[:, 1]
    first_new, first_old = int((history + replayed).sum()), 0
    neutral = np.full((1, taps), first_new + len(batch.input_ids))
    logged, log_places, log_rows, folded, unfolded = (list[Any]() for _ in range(5))
    for index, (source, start, target, fold) in enumerate(table.tolist()):
        old = np.arange(history + replayed[index])
        new = first_new + np.arange(*batch.starts[index : index + 2])
        rows, split = np.concatenate([first_old + old, new]), fold - start
        first_old += len(old)
        logged += [(source, row) for row in old]
        log_places += [(target, row) for row in range(len(rows) - split)]
        log_rows.append(rows[split:])
        windows = np.lib.stride_tricks.sliding_window_view(rows, taps)
        folded.append(np.concatenate([windows[:split], neutral]))  # so that none is empty
        unfolded.append(windows[split:])
    inputs = {
        "sources": table[:, 0],
        "targets": table[:, 2:3],
        "logged": np.array(logged, np.int64).reshape(-1, 2),
        "log_places": np.array(log_places, np.int64),
        "log_rows": np.concatenate(log_rows),
    }
    for part, steps in (("folded", folded), ("unfolded", unfolded)):
        inputs[f"{part}_rows"] = np.concatenate(steps)
        inputs[f"{part}_starts"] = np.cumsum([0, *map(len, steps)], dtype=np.int32)
    # Sorted by their own row, the steps are the replayed ones, the new ones and the neutral ones.
    order = np.concatenate([*folded, *unfolded])[:, -1].argsort()
    return inputs | {"delta_rows": order[replayed.sum() :][: len(batch.input_ids)]}
