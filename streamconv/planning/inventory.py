"""The closing pass of a plan: every file in the folder of every input is used, copied, left out, or an error."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_names import CONFIG, MODULES, OF_A_TOKENIZER, Role, role_of
from streamconv.core.files import File, Place
from streamconv.core.names import skeleton
from streamconv.core.notes import Note
from streamconv.core.pipeline_index import listed_folders
from streamconv.core.plans import FileStatus
from streamconv.errors import UsageError
from streamconv.model import unread_weights
from streamconv.model.open_source import OpenedSource
from streamconv.model.quantization import packed_names
from streamconv.options import matches_file
from streamconv.outputs.copied_files import is_text_only
from streamconv.outputs.folder_entries import FolderEntry, LeftOutReason, Lister
from streamconv.outputs.writer import LaidOut, WriteJob
from streamconv.storage.local import LocalPlace, is_same_place, resolved
from streamconv.support import limits
from streamconv.support.text import command_line, listed, suggestion

_NOT_IN_THE_SUMMARY = (
    LeftOutReason.NOT_NAMED,
    LeftOutReason.NOT_SUPPLIED,
    LeftOutReason.FIRST_SOURCES,
    LeftOutReason.REST_OF_THE_RUN,
    LeftOutReason.HOLDS_A_CREDENTIAL,
)


class Inventory:
    """The status of each input file, with notes. Making one raises if weights that are needed would be lost."""

    def __init__(self, job: WriteJob, opened: OpenedSource, output: LaidOut, read: list[File]) -> None:
        self.statuses: dict[str, FileStatus] = {}
        self.notes: list[Note] = []
        self._model, self._options, self._opened, self._output = job.model, job.options, opened, output
        self._lister = Lister(job.model, job.options, job.destination)
        self._read = {str(file) for file in read}
        copies = (file.source for file in output.side_files if isinstance(file.source, File) and not file.make)
        self._copied = {str(file) for file in copies}
        self._written = {*(file.name.removeprefix(output.subfolder) for file in output.side_files), *output.enclosed}
        self._seen: set[str] = set()
        self._names_left_out: list[str] = []

        self._account_for_the_source()
        if opened.adapter:
            self._account(opened.adapter.checkpoint.folder, LeftOutReason.NO_PLACE, " from the adapter's folder")
        if opened.named.is_folder():
            self._account(opened.named, LeftOutReason.REST_OF_THE_RUN)
        for other in opened.averaged:
            self._account(other.main.folder, LeftOutReason.FIRST_SOURCES)
            if other.named.is_folder():
                self._account(other.named, LeftOutReason.REST_OF_THE_RUN)
        if folder := job.model.source.configs.folder:
            self._account_for_the_supplier(folder)
        for folder in _folders_of(self._options.config, self._options.tokenizer):
            self._account(folder, LeftOutReason.NOT_NAMED)
        self.statuses |= {path: self._status_of(path) for path in sorted(self._read - self.statuses.keys())}
        self._require_patterns_match()

    def _account_for_the_source(self) -> None:
        model, source, named = self._model, self._opened.main, self._opened.named
        entries = {entry.name: entry for entry in self._top(source.folder)}
        for entry in self._output.entries:
            entries.pop(entry.name.partition("/")[0] + "/", None)
            entries[entry.name] = entry
        self._require_all_modules()
        self._require_no_listed_module_ignored()
        self._require_nothing_quantized(entries.values())
        if not named.is_folder():
            usual = LeftOutReason.NO_PLACE if model.keeps_its_files else LeftOutReason.NOT_NAMED
        else:
            is_a_run = source.steps and is_same_place(named, source.folder) and not model.keeps_its_files
            usual = LeftOutReason.REST_OF_THE_RUN if is_a_run else LeftOutReason.NO_PLACE
            copies_an_adapter = any(role_of(name) is Role.ADAPTER for name in self._written)
            if not copies_an_adapter or unread_weights.may_have_a_merged_adapter(source):
                self._opened.require_no_unmerged_adapter(self._options)
            entries |= {entry.name: entry for entry in self._other_weights(source, list(entries.values()), usual)}
        self._record(source.folder, list(entries.values()), usual, "")
        if model.library and named.is_folder() and not source.folder.names():
            self.notes.append(
                Note("output", "The source's folder cannot be listed, so only files with standard names are copied.")
            )

    def _account_for_the_supplier(self, folder: Place) -> None:
        """The folder of --config. The summary names what is taken from it, and not what is left."""
        if resolved(folder) in self._seen:
            return
        self._account(folder, LeftOutReason.NOT_SUPPLIED)
        taken = [name for name in sorted(self._written - {CONFIG}) if str(folder / name) in self._read]
        if taken:
            self.notes.append(Note("files", f"Copied from {folder}, because the source lacks them: {', '.join(taken)}"))

    def _require_all_modules(self) -> None:
        """sentence-transformers' dense modules and their like can be written only in a folder of that library's."""
        if self._opened.components and not self._model.library:
            adapter = self._opened.adapter
            folder = (adapter and adapter.sentence_folder) or self._opened.main.folder
            way_out = "These modules can be written only to a sentence-transformers folder, without --to. "
            raise unread_weights.unread_error(
                folder, [path.removesuffix("/") for path in self._opened.components], way_out
            )

    def _require_no_listed_module_ignored(self) -> None:
        folder, options = self._opened.main.folder, self._options
        if not options.ignore_file or MODULES not in self._written:
            return
        if ignored := list(filter(options.ignores, listed_folders(folder))):
            cause = f"{MODULES} lists {ignored[0]}, so sentence-transformers could not load the output without it"
            advice = f"To convert only the transformer, also add --ignore-file {MODULES}"
            raise UsageError("--ignore-file", cause, advice, arguments=["--ignore-file", MODULES])

    def _require_nothing_quantized(self, entries: Iterable[FolderEntry]) -> None:
        """A file that no index lists would stay quantized, in a folder whose config no longer says how."""
        if not self._model.source.dequantized_from:
            return
        for entry in entries:
            is_copied = str(entry.place) in self._copied and role_of(entry.name) is Role.WEIGHTS
            other = unread_weights.peek(entry.place) if is_copied else None
            if other and any(packed_names(other.tensors)):
                cause = (
                    "this file has quantized weights that the index does not list, so they would stay quantized in a "
                    "dequantized model"
                )
                advice = (
                    "To dequantize them too, add their names to the index's weight_map. If the model does not need "
                    f"them, add --ignore-file {command_line([entry.name])}"
                )
                raise unread_weights.UnreadWeightsError(entry.place, cause, advice)

    def _other_weights(
        self, source: Checkpoint, entries: list[FolderEntry], usual: LeftOutReason
    ) -> Iterator[FolderEntry]:
        """Each other weights file, with its reason. One that may hold a part of the model is an error."""
        reasons: dict[str, LeftOutReason | None] = {skeleton(str(file)): usual for file in source.files}
        unread, is_quantized = [], any(packed_names(source.tensors))
        for entry in entries:
            path, role = str(entry.place), role_of(entry.name)
            if entry.reason or "/" in entry.name or path in self._read or path in self._copied:
                continue
            if role not in (Role.WEIGHTS, Role.TRAINED_WITH_ADAPTER):
                continue
            if skeleton(path) not in reasons:
                other = unread_weights.peek(entry.place)
                if other is None or not (is_quantized or unread_weights.holds_weights(other)):
                    reasons[skeleton(path)] = usual
                else:
                    reasons[skeleton(path)] = (
                        LeftOutReason.OTHER_MODELS if unread_weights.is_another_model(other, source) else None
                    )
            if reason := reasons[skeleton(path)]:
                yield entry._replace(reason=usual if usual is LeftOutReason.REST_OF_THE_RUN else reason)
            else:
                unread.append(entry.name)
        if unread:
            raise unread_weights.unread_error(source.folder, unread)

    def _top(self, folder: Place) -> list[FolderEntry]:
        return list(islice(self._lister.top(folder), limits.CARRIED_FILES))

    def _account(self, folder: Place, usual: LeftOutReason, whose: str = "") -> None:
        if resolved(folder) not in self._seen:
            self._record(folder, self._top(folder), usual, whose)

    def _record(self, folder: Place, entries: list[FolderEntry], usual: LeftOutReason, whose: str) -> None:
        self._seen.add(resolved(folder))
        left: dict[LeftOutReason, list[str]] = {}
        for entry in entries:
            path = str(entry.place)
            if path in self._output.with_credentials:
                reason = LeftOutReason.HOLDS_A_CREDENTIAL
            elif path in self._read or path in self._copied:
                self.statuses[path] = self._status_of(path)
                continue
            elif entry.name.endswith("/") and any(
                each.startswith(path + _separator(entry.place)) for each in self._read
            ):
                self.statuses[path] = FileStatus("used")
                continue
            else:
                reason = self._reason(entry, usual)
            self.statuses[path] = FileStatus("left out", reason.value)
            self._names_left_out.append(entry.name)
            left.setdefault(reason, []).append(entry.name)
        for reason, names in left.items():
            if reason not in _NOT_IN_THE_SUMMARY:
                self.notes.append(Note("files", f"Not copied{whose} ({reason.value}): {listed(names)}"))

    def _reason(self, entry: FolderEntry, usual: LeftOutReason) -> LeftOutReason:
        role = role_of(entry.name)
        if usual in _NOT_IN_THE_SUMMARY and entry.reason is not LeftOutReason.IGNORED:
            is_the_sources_adapter = role is Role.ADAPTER and is_same_place(
                entry.place.parent, self._opened.main.folder
            )
            return (entry.reason or LeftOutReason.NO_PLACE) if is_the_sources_adapter else usual
        if entry.reason:
            return entry.reason
        if role is Role.PROCESSOR and is_text_only(self._options):
            return LeftOutReason.NOT_FOR_TEXT
        if role is Role.BOOKKEEPING:
            return LeftOutReason.TRAINING
        has_another_tokenizer = role in OF_A_TOKENIZER and self._output.tokenizer is not None
        return LeftOutReason.REPLACED if has_another_tokenizer else usual

    def _status_of(self, path: str) -> FileStatus:
        return FileStatus("copied" if path in self._copied else "used")

    def _require_patterns_match(self) -> None:
        folder = self._opened.main.folder
        for pattern in self._options.ignore_file:
            if folder.names() and not any(matches_file(name, pattern) for name in self._names_left_out):
                advice = (
                    suggestion(pattern, self._names_left_out)
                    + "A pattern is a path relative to the folder, in which * matches anything."
                )
                raise UsageError("--ignore-file", f"{pattern} does not match any file that can be ignored", advice)


def _folders_of(*paths: str | None) -> Iterator[Place]:
    """Of the options that name a local file or folder."""
    for path in paths:
        if path and os.path.exists(path):
            yield LocalPlace(path) if os.path.isdir(path) else LocalPlace(path).parent


def _separator(place: Place) -> str:
    return os.sep if isinstance(place, LocalPlace) else "/"
