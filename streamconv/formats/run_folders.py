"""Every kind of run folder. To add one, give it a row here."""

from streamconv.formats.llmc import runs as llmc_runs
from streamconv.formats.runs import RunFolder

RUN_FOLDERS = (RunFolder("llm.c run", llmc_runs.steps),)
