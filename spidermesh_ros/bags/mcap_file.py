"""Reading of complete or truncated MCAP files from any writer.

Nearly every part of the format is optional. rosbags requires several of those parts, and the `mcap`
library sorts a file without a chunk index in memory, so only its parsers are used here.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from mcap.reader import SeekingReader
from mcap.records import Channel, Chunk, ChunkIndex, DataEnd, McapRecord, Message, Schema
from mcap.stream_reader import StreamReader, breakup_chunk

from spidermesh_ros.bags.storage import Record, Storage, Topic, convert_to_ros2_type_name
from spidermesh_ros.errors import UserError

_MAGIC = b"\x89MCAP0\r\n"
_BLOCK_BYTES = 2**20


@dataclass
class _Block:
    """A byte range of the file that is read and sorted as a unit."""

    offset: int
    end_offset: int
    start_time: int = 2**64
    channels: set[int] = field(default_factory=set)


class McapFile(Storage):
    """An MCAP file, indexed by its summary section or, if that is incomplete, by a linear scan."""

    repair_hint = "run `mcap recover FILE.mcap -o REPAIRED.mcap`, and open that"

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._file = stack.enter_context(path.open("rb"))
        self._blocks: list[_Block] = []
        self._schemas: dict[int, Schema] = {}
        self._channels: dict[int, Channel] = {}
        self._counts = Counter[int]()  # messages per channel id
        self.start, self.end = 2**64, 0
        if not _MAGIC.startswith(self._file.read(len(_MAGIC))):
            raise UserError("it is not an MCAP file")
        self._file.seek(max(len(_MAGIC), path.stat().st_size - len(_MAGIC)))
        self.is_truncated = self._file.read() != _MAGIC
        if self.is_truncated or not self._load_index():
            self._build_index()
        self._topics = {i: self._create_topic(self._channels[i]) for i in self._counts}
        self.counts = Counter()
        for channel_id, count in self._counts.items():
            self.counts[self._topics[channel_id]] += count

    def read_records(self, topics: Collection[Topic]) -> Iterator[Record]:
        """Yield the records of `topics` in order of recording time."""
        channels = {i for i, topic in self._topics.items() if topic in topics}
        blocks = [block for block in self._blocks if block.channels & channels]
        # Only blocks that overlap in time are in memory together.
        heap: list[tuple[int, int, int, Record]] = []
        for block in sorted(blocks, key=lambda block: block.start_time):
            while heap and heap[0][0] < block.start_time:
                yield heapq.heappop(heap)[-1]
            for index, item in enumerate(self._read_block(block)):
                if isinstance(item, Message) and item.channel_id in channels:
                    topic, channel = self._topics[item.channel_id], self._channels[item.channel_id]
                    is_ros1 = channel.message_encoding == "ros1"
                    record = Record(topic, item.log_time, item.data, is_ros1)
                    heapq.heappush(heap, (record.time, block.offset, index, record))
        while heap:
            yield heapq.heappop(heap)[-1]

    def _load_index(self) -> bool:
        """Load the index from the summary section; return False unless it covers every message."""
        self._file.seek(0)
        summary = SeekingReader(self._file).get_summary()
        if summary is None or summary.statistics is None:
            return False
        statistics = summary.statistics
        counts = +Counter(statistics.channel_message_counts)
        index_count = sum(_count_indexed_messages(chunk) for chunk in summary.chunk_indexes)
        described = {n for n, c in summary.channels.items() if c.schema_id in {0, *summary.schemas}}
        is_complete = index_count == counts.total() == statistics.message_count
        if not is_complete or counts.keys() - described:
            return False
        self._schemas, self._channels, self._counts = summary.schemas, summary.channels, counts
        self.start, self.end = statistics.message_start_time, statistics.message_end_time
        for chunk in summary.chunk_indexes:
            offset, channels = chunk.chunk_start_offset, set(chunk.message_index_offsets)
            end_offset = offset + chunk.chunk_length
            self._blocks.append(_Block(offset, end_offset, chunk.message_start_time, channels))
        return True

    def _build_index(self) -> None:
        """Build the index by reading the file from the start to its last complete record."""
        block, byte_count = _Block(len(_MAGIC), len(_MAGIC)), 0
        self._blocks.append(block)
        try:
            for items in self._read_from_offset(block.offset):
                for item in items:
                    self._index_record(item, block)
                block.end_offset = self._file.tell()
                byte_count += sum(len(item.data) for item in items if isinstance(item, Message))
                if byte_count >= _BLOCK_BYTES:
                    block, byte_count = _Block(block.end_offset, block.end_offset), 0
                    self._blocks.append(block)
        except Exception as error:
            # The bytes after the last complete record are arbitrary, as is the parser's exception.
            if not self.is_truncated or isinstance(error, UserError):
                raise

    def _index_record(self, item: McapRecord, block: _Block) -> None:
        if isinstance(item, Schema):
            self._schemas[item.id] = item
        elif isinstance(item, Channel):
            self._channels[item.id] = item
        elif isinstance(item, Message) and item.channel_id in self._channels:
            self._counts[item.channel_id] += 1
            self.start, self.end = min(self.start, item.log_time), max(self.end, item.log_time)
            block.start_time = min(block.start_time, item.log_time)
            block.channels.add(item.channel_id)

    def _read_block(self, block: _Block) -> Iterator[McapRecord]:
        for items in self._read_from_offset(block.offset):
            yield from items
            if self._file.tell() >= block.end_offset:
                return

    def _read_from_offset(self, offset: int) -> Iterator[list[McapRecord]]:
        """Yield the records from byte `offset` on, as one list per chunk or unchunked record."""
        self._file.seek(offset)
        for item in StreamReader(self._file, skip_magic=True, emit_chunks=True).records:
            if isinstance(item, DataEnd):
                return
            if not isinstance(item, Chunk):
                yield [item]
            elif item.compression in ("", "zstd", "lz4"):
                yield breakup_chunk(item, validate_crc=True)
            else:
                raise UserError(f"its compression is {item.compression[:20]!r}, not zstd or lz4")

    def _create_topic(self, channel: Channel) -> Topic:
        schema = self._schemas.get(channel.schema_id)
        type_name = schema.name if schema else "unknown"
        if channel.message_encoding in ("cdr", "ros1"):
            return Topic(channel.topic, convert_to_ros2_type_name(type_name))
        return Topic(channel.topic, f"{type_name} in {channel.message_encoding}")


def _count_indexed_messages(chunk: ChunkIndex) -> int:
    """Count a chunk's messages from its index size: 15 bytes per channel and 16 per message."""
    return (chunk.message_index_length - 15 * len(chunk.message_index_offsets)) // 16
