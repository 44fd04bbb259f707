"""Convert the JSON exports of Label Studio and Prodigy to flat records with a `label`."""

from collections import defaultdict
from typing import Any

type Record = dict[str, Any]


def is_label_studio_task(record: Record) -> bool:
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def _collect_choices(task: Record) -> dict[str, list[str]]:
    """Return the distinct choices that people made in a task, by question. A ground truth overrides the others."""
    annotations = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
    choices = defaultdict[str, set[str]](set)
    for annotation in [annotation for annotation in annotations if annotation.get("ground_truth")] or annotations:
        for result in annotation.get("result") or []:
            if result.get("type") == "choices":
                choices[result.get("from_name", "label")].update(result["value"]["choices"])
    return {question: sorted(values) for question, values in choices.items()}


def _convert_label_studio_tasks(tasks: list[Record]) -> list[Record]:
    """Return each task's data with one column per question. The column of a project's only question is `label`."""
    task_choices = [_collect_choices(task) for task in tasks]
    questions = sorted(set[str]().union(*task_choices))
    headers = {question: question if len(questions) > 1 else "label" for question in questions}
    records = []
    for task, choices in zip(tasks, task_choices, strict=True):
        record = {"id": task.get("id")}
        record |= {f"data_{key}" if key in headers.values() else key: value for key, value in task["data"].items()}
        for question, header in headers.items():
            values = choices.get(question)
            record[header] = values[0] if values and len(values) == 1 else values
        records.append(record)
    return records


def _is_prodigy_example(record: Record) -> bool:
    return "answer" in record and ("_input_hash" in record or "_task_hash" in record)


def _convert_prodigy_example(example: Record) -> Record:
    """Keep the label, or the selected option, only if it was accepted.

    The original fields get a prefix, so that a table written from these records is not converted again.
    """
    record = {f"prodigy_{key}" if key in ("label", "answer") else key: value for key, value in example.items()}
    label = example.get("accept", example.get("label"))
    return record | {"label": label if example["answer"] == "accept" else None}


def convert_tool_export(records: list[Record]) -> list[Record] | None:
    """Return `records` as posts if an annotation tool exported them, or else None."""
    if all(map(is_label_studio_task, records)):
        return _convert_label_studio_tasks(records)
    if any(map(_is_prodigy_example, records)):
        return [_convert_prodigy_example(record) if "answer" in record else record for record in records]
    return None
