"""Convert other text encodings, workbooks and GPX to delimited UTF-8 text, so that one reader handles all."""

import csv
import shutil
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from zipfile import ZipFile

from qrl_fed.data.formats.columns import UnsupportedLogError
from qrl_fed.data.formats.unpack import MAX_COMPRESSION_RATIO, SourceFile, get_max_unpacked_bytes

MAX_JSON_CHARACTERS = 100 * 10**6  # of one document, which is parsed in memory; in JSON lines, each line is one
MAX_GPX_BYTES = 100 * 10**6  # the whole XML tree is parsed in memory
ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "cp1252", "gb18030"]  # the candidates for a file that is not UTF-8
_BLOCK_BYTES = 1 << 18  # read at a time to validate UTF-8
_open_temp_file = partial(NamedTemporaryFile, "w", encoding="utf-8", errors="replace", newline="", delete=False)


def convert_to_utf8(file: SourceFile, temp_directory: Path) -> SourceFile:
    """Return `file` if it is UTF-8, or else a UTF-8 copy. The encoding is detected from the first invalid block."""
    block = _find_non_utf8_block(file)
    if block is None:
        return file
    from charset_normalizer import from_bytes

    if b"\0" in block:  # in UTF-16, the block may end between the two bytes of a character
        block = block[: len(block) // 2 * 2]
    # The threshold disables the library's rejection of text that does not resemble natural language.
    match = from_bytes(block, cp_isolation=ENCODINGS, threshold=100).best()
    if match is None or "\0" in str(match)[:1000]:
        raise UnsupportedLogError(f"{file.name} is not a GPS log: it is not text in UTF-8, UTF-16, Windows-1252 or GBK")
    with (
        Path(file.path).open(encoding=match.encoding, errors="replace") as original,
        _open_temp_file(dir=temp_directory) as copy,
    ):
        shutil.copyfileobj(original, copy)
    return file._replace(path=copy.name)


def _find_non_utf8_block(file: SourceFile) -> bytes | None:
    with Path(file.path).open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES) + stream.readline(MAX_JSON_CHARACTERS):
            if b"\0" in block[:2]:  # UTF-16 without a byte order mark
                return block
            if not block.isascii() and block.decode(errors="ignore").encode() != block:
                return block
    return None


def convert_workbook(file: SourceFile, temp_directory: Path) -> list[SourceFile]:
    """Convert each sheet of an .xlsx workbook to a tab-separated file."""
    import openpyxl

    sheet_files = []
    with Path(file.path).open("rb") as stream:
        try:
            if sum(member.file_size for member in ZipFile(stream).infolist()) > get_max_unpacked_bytes(file):
                raise ValueError(f"it unpacks to over {MAX_COMPRESSION_RATIO} times its size")
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # some programs store wrong dimensions
                name = f"{file.name}/{sheet.title}.xlsx" if len(workbook.worksheets) > 1 else file.name
                sheet_files.append(write_temp_table(file._replace(name=name), sheet.values, temp_directory))
        except Exception as error:  # openpyxl has no specific exception for a corrupt file
            raise UnsupportedLogError(f"{file.name} is corrupt, or is not a standard workbook ({error})") from None
    return sheet_files


def convert_gpx(file: SourceFile, temp_directory: Path) -> SourceFile:
    """Convert GPX to rows of time, latitude, longitude and, if there are several tracks, `/` and the track's name."""
    from lxml import etree

    if file.size > MAX_GPX_BYTES:
        raise UnsupportedLogError(f"{file.name} exceeds the limit of {MAX_GPX_BYTES // 10**6} MB for GPX: split it")
    try:
        tracks = etree.fromstring(Path(file.path).read_bytes().lstrip()).findall("{*}trk")
    except etree.XMLSyntaxError as error:
        detail = " ".join(error.msg.split())[:200]
        raise UnsupportedLogError(f"{file.name} is truncated, or is not GPX: {detail}") from None
    if all(track.find(".//{*}trkpt/{*}time") is None for track in tracks):
        raise UnsupportedLogError(
            f"{file.name} has no track points with times, so it may be a planned route: export the recorded "
            "track with its timestamps"
        )

    def iter_rows() -> Iterator[Iterable[object]]:
        for track_number, track in enumerate(tracks, start=1):
            track_name = track.findtext("{*}name", "").strip() or track_number
            id_suffix = f"/{track_name}" if len(tracks) > 1 else ""
            for point in track.iter("{*}trkpt"):
                yield point.findtext("{*}time", "").strip(), point.get("lat"), point.get("lon"), id_suffix

    return write_temp_table(file, iter_rows(), temp_directory)


def write_temp_table(file: SourceFile, rows: Iterable[Iterable[object]], temp_directory: Path) -> SourceFile:
    """Write `rows` to a temporary tab-separated file that replaces `file`.

    Only DuckDB reads it. The formula guard of `write_csv_rows` would corrupt negative coordinates, which are text here.
    """
    with _open_temp_file(dir=temp_directory) as table:
        csv.writer(table, delimiter="\t", lineterminator="\n").writerows(rows)
    return file._replace(path=table.name)
