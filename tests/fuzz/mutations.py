"""Ways to damage bytes, text, protobuf messages and nested plain data."""

import re
import zlib

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor

INTEGERS = (0, 0, 1, 1, -1, -1, 2, 3, -2, 4, 7, -9, 100, 2**20, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63))
FLOATS = (0.0, -1.0, 0.5, 1e-30, 1e6, 1e30, float("inf"), float("-inf"), float("nan"))
TEXTS = ("", "x", "é\n\x1b[2J", "[/bold]", "..", "\0", "9" * 5000, "<b>", "\u202e")
_TOKENS = (*map(str, INTEGERS + FLOATS), *TEXTS, *"{}[]()<>=,.\"'#@:", "true", "[[a]]", "1979-05-27", "{a = 1}", "?")


def damaged_bytes(random, data):
    data = bytearray(data)
    for _ in range(random.choice((1, 1, 1, 2, 5))):
        at, length = random.randrange(len(data) + 1), random.choice((1, 1, 2, 8, 64))
        match random.randrange(7):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = random.choice((random.randbytes(length), data[at : at + length]))
            case 3:
                data[at : at + length] = random.choice((b"\0", b"\xff")) * length
            case _:
                data[at : at + 1] = [byte ^ (1 << random.randrange(8)) for byte in data[at : at + 1]]
    return bytes(data)


def damaged_text(random, text):
    if random.random() < 0.15:
        return damaged_bytes(random, text.encode())
    tokens = re.findall(r"-?\d[\w.+-]*|\w+|\s+|.", text)
    numbers = [at for at, token in enumerate(tokens) if token[-1].isdigit()]
    for _ in range(random.choice((1, 1, 2, 3))):
        if random.random() < 0.6:
            tokens[random.choice(numbers)] = str(random.choice((*INTEGERS, *FLOATS, 10**15, 0.001)))
        else:
            tokens[random.randrange(len(tokens))] = random.choice(random.choice((tokens, _TOKENS)))
    return "".join(tokens).encode()


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _messages(child)


def damage_message(random, root):
    """Changes one field, so that the file still parses. Most changes go to nodes, attributes and small tensors."""
    messages = list(_messages(root))
    weights = {onnx.AttributeProto: 8, onnx.NodeProto: 5, onnx.TensorProto: 6, onnx.TensorShapeProto.Dimension: 2}
    (message,) = random.choices(messages, [weights.get(type(each), 1) for each in messages])
    if isinstance(message, onnx.TensorProto) and message.raw_data and random.random() < 0.75:
        return _damage_tensor(random, message)
    if isinstance(message, onnx.NodeProto) and random.random() < 0.3 and _add_attribute(random, message):
        return None
    present = [field for field, _ in message.ListFields() if field.name not in ("name", "type")]
    field = random.choice(present if present and random.random() < 0.85 else message.DESCRIPTOR.fields)
    names = [name for each in messages if isinstance(each, onnx.NodeProto) for name in (*each.input, *each.output)]
    if not field.is_repeated:
        if field.message_type or random.random() < 0.1:
            return message.ClearField(field.name)
        return setattr(message, field.name, _scalar(random, field, names))
    items = getattr(message, field.name)
    if items and random.random() < 0.3:
        del items[random.randrange(len(items))]
    elif field.message_type:
        items.add().MergeFrom(random.choice(items[:-1] or items))
    elif items and random.random() < 0.7:
        items[random.randrange(len(items))] = _scalar(random, field, names)
    else:
        items.append(_scalar(random, field, names))
    return None


def damage_number(random, graph):
    attributes = [each for node in graph.node for each in node.attribute if each.ints or each.HasField("i")]
    tensors = [each for each in graph.initializer if 0 < len(each.raw_data) <= 64]
    chosen, number = random.choice([*attributes, *tensors, *graph.node, None]), random.choice(INTEGERS)
    if isinstance(chosen, onnx.NodeProto):
        _add_attribute(random, chosen)
    elif isinstance(chosen, onnx.TensorProto):
        _damage_tensor(random, chosen)
    elif chosen and chosen.ints:
        chosen.ints[random.randrange(len(chosen.ints))] = number
    elif chosen:
        chosen.i = number


def _scalar(random, field, names):
    if field.enum_type:
        return random.choice(field.enum_type.values).number
    if field.name == "op_type":
        return random.choice(sorted({schema.name for schema in onnx.defs.get_all_schemas()}))
    match field.type:
        case FieldDescriptor.TYPE_STRING:
            return random.choice(names if names and random.random() < 0.7 else (*TEXTS, *map(str, INTEGERS)))
        case FieldDescriptor.TYPE_BYTES:
            return random.choice(TEXTS).encode()
        case FieldDescriptor.TYPE_FLOAT | FieldDescriptor.TYPE_DOUBLE:
            return random.choice(FLOATS)
        case FieldDescriptor.TYPE_INT64:
            return random.choice(INTEGERS)
    return random.randrange(30)


def _add_attribute(random, node):
    formals = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
    if not (absent := sorted(formals.keys() - {each.name for each in node.attribute})):
        return False
    name, integers = random.choice(absent), random.choices(INTEGERS, k=random.choice((1, 2, 2, 4)))
    values = {"INT": integers[0], "INTS": integers, "FLOAT": random.choice(FLOATS), "FLOATS": [random.choice(FLOATS)]}
    kind = str(formals[name].type).rpartition(".")[2]
    node.attribute.append(onnx.helper.make_attribute(name, values.get(kind, ["Relu"] if kind == "STRINGS" else "x")))
    return True


def _damage_tensor(random, tensor):
    """Leaves a well-formed tensor, with another shape or one odd value."""
    try:
        array = onnx.numpy_helper.to_array(tensor).copy()
    except (ValueError, KeyError, TypeError):  # It was damaged before.
        return
    if array.size and random.random() < 0.5:
        with np.errstate(all="ignore"):
            odd = np.array(random.choice(INTEGERS if array.dtype.kind in "iu" else FLOATS)).astype(array.dtype)
        array.flat[random.randrange(array.size)] = odd
    else:
        shape = list(array.shape)
        at = random.randint(0, len(shape))
        shape[at : at + random.randint(0, 1)] = random.choice(([], [0], [1], [2], [3]))
        array = np.resize(array, shape)
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def damaged_data(random, value):
    """Changes one item somewhere in nested lists and dictionaries."""
    if isinstance(value, dict | list) and value and random.random() < 0.95:
        keys = list(value) if isinstance(value, dict) else range(len(value))
        (key,) = random.choices(keys, [4 if isinstance(value[key], dict | list) else 1 for key in keys])
        value = value.copy()
        if random.random() < 0.05:
            del value[key]
        else:
            value[key] = damaged_data(random, value[key])
        return value
    if isinstance(value, bytes) and value.startswith(b"\x78") and random.random() < 0.8:
        try:
            array = np.frombuffer(zlib.decompress(value), "<i8").copy()
        except (zlib.error, ValueError):  # It was damaged before.
            return value
        array[random.choice((0, slice(None)))] = random.choice(INTEGERS)
        return zlib.compress(array.tobytes())
    alike = {int: INTEGERS, float: FLOATS, str: TEXTS}.get(type(value))
    return random.choice(alike if alike and random.random() < 0.85 else (None, True, 1, 1.5, "x", b"x", [], {}))
