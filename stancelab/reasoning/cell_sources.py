"""Describe an assignment as the stamps and the sidecar of its cells record it."""

from pathlib import PurePath

from stancelab.data import Codebook
from stancelab.data.provenance import ColumnProvenance, TaskRecord
from stancelab.data.stamps import DECLARED_CODEBOOK_RANK, DIGEST_LENGTH, CellSource, Flag
from stancelab.llm.task import Task
from stancelab.reasoning.assignments import TaskAssignment
from stancelab.utils.files import compute_digest

_FIELD_FLAGS = {"text": Flag.TEXT, "context": Flag.CONTEXT, "source": Flag.SOURCE, "target": Flag.TARGET}


def create_cell_source(assignment: TaskAssignment, codebook: Codebook, identity: str) -> CellSource:
    """Return the source of the cells of `assignment`. `identity` is the digest of its engine's identity."""
    task, llm = assignment.task, assignment.llm
    request = {
        "settings": {name: value for name, value in llm.get_reply_settings().items() if name != "name"},
        "prompt": task.template.text,
        "max_tokens": llm.max_tokens or task.max_tokens,
        "uses_image": task.uses_image,
        "verdict_format": task.verdict_format,
        "sample_count": assignment.sample_count,
    }
    optional_parts = {"answers": task.answers, "fewshot": task.fewshot and task.fewshot.digest}
    request |= {name: part for name, part in optional_parts.items() if part}
    is_declared = bool(codebook.domain or (codebook.labels and not codebook.inferred))
    model = PurePath(llm.model).name if PurePath(llm.model).is_absolute() else llm.model
    return CellSource(
        name=f"{llm.engine}:{model}",
        weights=identity[:DIGEST_LENGTH],
        request=compute_digest(request)[:DIGEST_LENGTH],
        codebook_rank=DECLARED_CODEBOOK_RANK if is_declared else len(codebook.labels),
        codebook=compute_digest(task.describe_codebook(codebook))[:DIGEST_LENGTH],
        columns=task.template.column_fields,
    )


def get_input_flags(task: Task) -> Flag:
    """Return the parts of a post that the requests of `task` include."""
    flags = Flag(sum(_FIELD_FLAGS[name] for name in task.template.fields & set(_FIELD_FLAGS)))
    return flags | Flag.IMAGE if task.uses_image else flags


def create_provenance(assignment: TaskAssignment, source: CellSource) -> ColumnProvenance:
    """Return the record of `source`, without token counts."""
    task = assignment.task
    return ColumnProvenance(
        llm_settings=assignment.llm.get_reply_settings(),
        prompt_name=task.template.name,
        prompt_text=task.template.text,
        signature=source.signature,
        fewshot_count=task.fewshot.count if task.fewshot else 0,
        task=TaskRecord(
            name=task.base_name or task.name,
            required_inputs=task.column.required_inputs,
            uses_image=task.uses_image,
            answers=task.answers,
        ),
    )
