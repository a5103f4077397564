"""Finds the version of its operator that a node is written for. Some tools mix those of several opsets."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx
from onnx.defs import OpSchema

from ipusim.errors import Error
from ipusim.frontend.onnx.attributes import (
    Attributes,
    as_type,
    attribute_type,
    is_neutral,
    listed_attributes,
    split_off_extras,
    type_name,
)
from ipusim.frontend.onnx.schemas import find_schema, history
from ipusim.ops.notes import Notes
from ipusim.ops.registry import OLDEST_OPSET, OPERATORS, Value

_OPTIONAL = OpSchema.FormalParameterOption.Optional

#: Before ONNX defined these, tools gave their names to other operators.
_NAMESAKES = ("MeanVarianceNormalization", "Pack", "Unpack")
#: At these opsets the meaning changed. A node in the other side's form is plain only if it has the attribute named.
_NEW_MEANINGS = {"Resize": (11, "coordinate_transformation_mode"), "Scan": (9, None)}


class Form(NamedTuple):
    """What a node has, apart from the types of its inputs."""

    attributes: Attributes
    #: None is an input that is left out.
    inputs: Sequence[Value | None]
    outputs: int


class Reading(NamedTuple):
    schema: OpSchema
    opset: int
    #: Those of the schema, with the defaults of those that the node leaves out.
    attributes: Attributes


def nearest_schema(domain: str, op_type: str, opset: int) -> OpSchema | None:
    """The operator at this opset or, if a later one adds it, at that."""
    if schema := find_schema(domain, op_type, opset):
        return schema
    is_plain = not domain and opset > 0 and op_type not in _NAMESAKES
    return next(iter(history(domain, op_type)), None) if is_plain else None


def is_understood(schema: OpSchema) -> bool:
    """Whether the operator's lowering knows this version. One for opset 7 gets older nodes through their adapters."""
    operator = OPERATORS.get((schema.domain, schema.name))
    if schema.domain or operator is None or operator.since <= OLDEST_OPSET:
        return True
    oldest = find_schema(schema.domain, schema.name, operator.since)
    return oldest is None or schema.since_version >= oldest.since_version


def read_node(own: OpSchema, opset: int, form: Form, notes: Notes) -> Reading:
    """`own` is the `nearest_schema` of the model's opset."""
    attributes, extras = split_off_extras(form.attributes, own)
    form = form._replace(attributes=attributes)
    if is_early := opset < (first := history(own.domain, own.name)[0].since_version):
        if extras:
            raise Error(f"ONNX adds it in opset {first}, without the attribute {extras[0]}, so it may be a tool's own")
        notes.add("Operators that a later opset adds run as that defines them", f"{own.name} (opset {first})")
    if own.deprecated and history(own.domain, own.name)[-1].deprecated:
        notes.add("Operators that the model's opset has dropped run as they did before", own.name)
    _check_test_mode(own.name, opset, form)
    schema = own
    if fault := _fault(own, form) or _later_outputs(own, form):
        if not (other := next((each for each in _other_versions(own, form) if not _fault(each, form)), None)):
            raise Error(fault)
        schema = other
        notes.add(
            "Nodes with the attributes or inputs of another opset run as that defines them",
            f"{own.name} (opset {schema.since_version})",
        )
    formal = schema.attributes
    for name in (*extras, *(name for name in attributes if name not in formal)):
        notes.add("Attributes that are not the operator's own are ignored", f"{name} of {own.name}")
    read = {name: each.default_value for name, each in formal.items() if each.default_value.type}
    for name, attribute in attributes.items():
        if name in formal and (converted := as_type(attribute, attribute_type(formal[name]))):
            read[name] = converted
            if converted is not attribute:
                notes.add("Attributes of the wrong type are converted", f"{name} of {own.name}")
    return Reading(schema, opset if schema is own and not is_early else schema.since_version, read)


def _other_versions(own: OpSchema, form: Form) -> list[OpSchema]:
    """The nearest first. Only an attribute shows a node to be older: what it lacks may as well be a mistake."""
    versions = [each for each in history(own.domain, own.name) if is_understood(each)]
    later = [each for each in versions if each.since_version > own.since_version and form.outputs <= each.max_output]
    earlier = [each for each in versions if each.since_version < own.since_version]
    found = later + earlier[::-1] if _attribute_fault(own, form.attributes) else later
    change, name = _NEW_MEANINGS.get(own.name, (0, None))
    is_old = own.since_version < change
    return [each for each in found if name in form.attributes or (each.since_version < change) == is_old]


def _fault(schema: OpSchema, form: Form) -> str | None:
    """Why the node is not of this version."""
    if fault := _attribute_fault(schema, form.attributes):
        return fault
    if missing := [name for name, each in schema.attributes.items() if each.required and name not in form.attributes]:
        return f"the attribute {missing[0]} is missing"
    if len(form.inputs) < schema.min_input:
        return f"it takes at least {schema.min_input} input(s), not {len(form.inputs)}"
    if len(form.inputs) > schema.max_input:
        return f"at this opset it takes at most {schema.max_input} input(s), not {len(form.inputs)}"
    for position, value in enumerate(form.inputs):
        if value is None and (formal := schema.inputs[min(position, len(schema.inputs) - 1)]).option != _OPTIONAL:
            return f"its input {formal.name} is missing"
    return None


def _attribute_fault(schema: OpSchema, attributes: Attributes) -> str | None:
    formal = schema.attributes
    for name, attribute in attributes.items():
        if name not in formal and not is_neutral(attribute):
            return f"at this opset it has no attribute {name}; it has: {listed_attributes(schema)}"
        if name in formal and not as_type(attribute, wanted := attribute_type(formal[name])):
            return f"the attribute {name} must be {type_name(wanted)}, not {type_name(attribute.type)}"
    return None


def _later_outputs(schema: OpSchema, form: Form) -> str | None:
    if schema.max_output < form.outputs <= history(schema.domain, schema.name)[-1].max_output:
        return f"at this opset it gives at most {schema.max_output} output(s), not {form.outputs}"
    return None


def _check_test_mode(op_type: str, opset: int, form: Form) -> None:
    """Before opset 7 is_test chose between training and inference. It must agree with what has chosen since."""
    if (is_test := form.attributes.get("is_test")) is None:
        return
    if op_type == "BatchNormalization":
        trains = form.outputs > 1 or bool(form.attributes.get("training_mode", onnx.AttributeProto()).i)
        if trains == bool(is_test.i or is_test.f):
            mode = "training" if trains else "inference"
            raise Error(f"it has the outputs of {mode}, but its attribute is_test asks for the opposite")
    elif len(form.inputs) > 2 or (opset >= OLDEST_OPSET and not is_neutral(is_test)):
        raise Error(f"from opset {OLDEST_OPSET} it has no attribute is_test, so it is not clear whether it trains")
