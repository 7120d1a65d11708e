"""Nodes of opsets before 11, in today's terms.

Most old operators differ only in having an attribute where there is now an input, and the table of
operators serves both.
"""

from __future__ import annotations

from dataclasses import replace

from tdsl.onnx.network import Step

OLDEST_CURRENT_OPSET = 11
_HINTS = ("consumed_inputs", "is_test", "output_sequence", "broadcast")
_RENAMED = {("Resize", 10): "Upsample", ("Scan", 8): "tdsl.BatchedScan"}


def upgraded(step: Step, opset: int) -> list[Step]:
    name, old = step.operator, step.attributes
    attributes = {key: value for key, value in old.items() if key not in _HINTS}
    if name == "BatchNormalization" and old.get("spatial"):
        del attributes["spatial"]
    if name == "Pad" and "paddings" in old:
        attributes["pads"] = attributes.pop("paddings")
    if name == "Concat":
        attributes.setdefault("axis", 1)
    if name == "Upsample" and "height_scale" in old:
        attributes["scales"] = [1, 1, attributes.pop("height_scale"), attributes.pop("width_scale")]
    step = replace(step, operator=_RENAMED.get((name, opset), name), attributes=attributes)
    if opset >= 7 or not (name == "PRelu" or ("broadcast" in old and "axis" in old)):
        return [step]
    # The second operand was lined up with the first at an axis, and not at the end.
    aligned = f"{step.outputs[0]}\0aligned"
    align = Step(
        "tdsl.Align", step.where, step.inputs, {"axis": attributes.pop("axis", 1)}, (aligned,)
    )
    return [align, replace(step, inputs=(step.inputs[0], aligned))]
