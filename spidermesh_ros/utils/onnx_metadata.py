"""The metadata of an ONNX file, read without `onnx` and without an inference runtime."""

from pathlib import Path

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

# Field numbers in onnx.proto.
_METADATA_PROPS = 14  # of ModelProto
_KEY, _VALUE = 1, 2  # of StringStringEntryProto
_LENGTH_DELIMITED = 2  # the wire type of strings and messages


def read_onnx_metadata(path: Path) -> dict[str, str]:
    """Return the `metadata_props` of the file `path`. Raises ValueError if it is not protobuf."""
    try:
        fields = _parse_fields(path.read_bytes())
        entries = [dict(_parse_fields(data)) for key, data in fields if key == _METADATA_PROPS]
    except DecodeError as error:
        raise ValueError("it is not a valid ONNX file") from error
    return {entry.get(_KEY, b"").decode(): entry.get(_VALUE, b"").decode() for entry in entries}


def _parse_fields(message: bytes) -> list[tuple[int, bytes]]:
    """Return the number and the data of each length-delimited field of the serialized `message`."""
    fields = UnknownFieldSet(Empty.FromString(message))
    return [(f.field_number, f.data) for f in fields if f.wire_type == _LENGTH_DELIMITED]
