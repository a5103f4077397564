"""Which attributes of a node count: those that a version of its operator defines, and no tool's own remarks."""

import difflib
import functools
import re
from collections.abc import Iterator, Mapping

import onnx
from onnx import AttributeProto, helper
from onnx.defs import OpSchema

from ipusim.errors import Error
from ipusim.frontend.onnx.schemas import history

Attributes = Mapping[str, AttributeProto]

#: With these values an attribute asks for what the versions without it do anyway. None is any value.
_NEUTRAL: dict[str, int | None] = {
    **dict.fromkeys(("consumed_inputs", "output_sequence", "broadcast")),
    **dict.fromkeys(("is_test", "spatial", "largest", "sorted"), 1),
    **dict.fromkeys(("noop_with_empty_axes", "allowzero", "count_include_pad", "storage_order"), 0),
}


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_ACTIVATIONS = _set("relu relu6 leakyrelu prelu elu selu gelu silu swish hardswish mish sigmoid tanh softmax clip")
_FUSIONS = _ACTIVATIONS | _set("activation activations act fuse fused fusion nonlinearity post postop")
#: The words of a name that speaks of the arithmetic, or of the order of the elements.
_ARITHMETIC = _FUSIONS | _set(
    """
    abs add adj adjoint align alpha approximate axes axis beta bias border causal ceil channel channels clamp coeff
    coefficient deconv depthwise dilation dilations dim dims div divisor eps epsilon exclusive factor flip floor format
    gain gamma global group groups heads interpolation inverse invert keep kernel ksize layout leak leaky log lower mask
    max mean method min mode mul multiplier negate negative nhwc norm normalize normalized offset order pad padding pads
    perm permute pool pooling power quant quantize quantized rate reduce reduction residual reverse round rounding
    saturate scale scales scaling shift slope stride strides sum temperature threshold train training trans transpose
    transposed upper variance window zero zp
    """
)
#: A name that ends so labels the node, whatever its other words are.
_LABELS = _set("name names id comment doc source")
#: A name that starts so is about a tool's own work.
_TOOLING = _set("debug execution profile profiling schedule trace")
#: A name that ends so gives the width of a number on some other hardware, unless it is about a window or a group.
_WIDTHS = _set("size bits bitwidth bytes")
_OPERANDS = _set("act activation activations bias add mul sum quant")
_OTHER_LAYOUTS = _set("nhwc nwc ndhwc hwio ohwi hwcn channels_last")
_OWN_LAYOUTS = _set("nchw ncw ncdhw channels_first")
_NO_ACTIVATION = (0, "", "none", "linear", "identity")
_SIMILAR = 0.8


def is_neutral(attribute: AttributeProto) -> bool:
    wanted = _NEUTRAL.get(attribute.name, "not listed")
    return wanted is None or (attribute.type == AttributeProto.INT and attribute.i == wanted)


def attribute_type(formal: OpSchema.Attribute) -> int:
    number: int = AttributeProto.AttributeType.Value(str(formal.type).rpartition(".")[2])
    return number


def type_name(number: int) -> str:
    name: str = AttributeProto.AttributeType.Name(number)
    return name


def listed_attributes(schema: OpSchema) -> str:
    return ", ".join(sorted(schema.attributes)) or "none"


def as_type(attribute: AttributeProto, wanted: int) -> AttributeProto | None:
    """The same numbers as another type of attribute, if that holds them: 1 as 1.0 or as [1], and back."""
    if attribute.type == wanted:
        return attribute
    numeric = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS)
    if attribute.type not in numeric or wanted not in numeric:
        return None
    value = helper.get_attribute_value(attribute)
    numbers = value if isinstance(value, list) else [value]
    is_list, is_whole = type_name(wanted).endswith("S"), type_name(wanted).startswith("INT")
    if (not is_list and len(numbers) != 1) or (is_whole and not all(n % 1 == 0 and abs(n) < 2**63 for n in numbers)):
        return None
    numbers = [int(n) if is_whole else float(n) for n in numbers]
    return helper.make_attribute(attribute.name, numbers if is_list else numbers[0], attr_type=wanted)


def split_off_extras(given: Attributes, schema: OpSchema) -> tuple[Attributes, list[str]]:
    """The attributes that some version of the operator has, and the names of the others, which change nothing."""
    known = _attribute_names(schema.domain, schema.name)
    extras = [name for name in given if name not in known and not name.startswith("_")]
    for name in extras:
        if doubt := next(_doubts(given[name], schema), None):
            raise Error(f"it has no attribute {name}, and {doubt}; it has: {listed_attributes(schema)}")
    return {name: attribute for name, attribute in given.items() if name in known}, extras


def _doubts(attribute: AttributeProto, schema: OpSchema) -> Iterator[str]:
    """Why an attribute that the operator lacks may be meant to change its result."""
    words, value = _words(attribute.name), _plain_value(attribute)
    if is_neutral(attribute) or value in _OWN_LAYOUTS or (_FUSIONS.intersection(words) and value in _NO_ACTIVATION):
        return
    own = sorted(_attribute_names(schema.domain, schema.name) - _NEUTRAL.keys() | schema.attributes.keys())
    spelt = {"".join(_words(real)): real for real in (*(each.name for each in schema.inputs), *own)}
    for match in difflib.get_close_matches("".join(words), spelt, cutoff=_SIMILAR):
        yield f"that may stand for {spelt[match]}"
    if words and (words[-1] in _LABELS or words[0] in _TOOLING):
        return
    for real in own:
        if real not in _NEUTRAL and set(words).intersection(_words(real)) - _WIDTHS:
            yield f"that may stand for {real}"
    telling = set(words) - _OPERANDS if words and words[-1] in _WIDTHS else set(words)
    names_arithmetic = value in _OTHER_LAYOUTS | _ACTIVATIONS and value != schema.name.lower()
    holds_data = type_name(attribute.type).removesuffix("S").endswith(("TENSOR", "GRAPH"))
    if telling & _ARITHMETIC or "_".join(words) in _all_attribute_names() or names_arithmetic or holds_data:
        yield "ignoring it could change the result"


def _words(name: str) -> list[str]:
    """Of snake_case and camelCase alike."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def _plain_value(attribute: AttributeProto) -> int | str | None:
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="replace").lower()
    return attribute.i if attribute.type == AttributeProto.INT else None


@functools.cache
def _attribute_names(domain: str, op_type: str) -> frozenset[str]:
    return frozenset(name for schema in history(domain, op_type) for name in schema.attributes)


@functools.cache
def _all_attribute_names() -> frozenset[str]:
    schemas = onnx.defs.get_all_schemas_with_history()
    return frozenset("_".join(_words(name)) for schema in schemas if not schema.domain for name in schema.attributes)
