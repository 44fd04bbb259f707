"""Select the best point of a grid search in each fold."""

import logging

from stancelab.commands.training.job import GridSelection, TrainingJob, get_shared_items
from stancelab.runs.systems import GridTrial

logger = logging.getLogger(__name__)


def select_best_trials(trials: list[TrainingJob]) -> GridSelection:
    """Train `trials`, select the one with the highest dev macro F1 in each fold, and delete the others' weights.

    Another fold's score has no effect, since it may depend on the labels that this fold is tested on.
    """
    shared_names = get_shared_items([trial.settings for trial in trials]).keys()
    points = [{name: value for name, value in trial.settings.items() if name not in shared_names} for trial in trials]
    selection = GridSelection({}, [])
    for results in zip(*(trial.fit() for trial in trials), strict=True):
        scores, fold_name = [result.dev_macro_f1 for result in results], results[0].fold_name
        best_index = scores.index(max(scores))
        selection.plans[fold_name] = trials[best_index].plan
        selection.trials.extend(
            GridTrial(settings=point, fold_name=fold_name, dev_macro_f1=scores[index], is_selected=index == best_index)
            for index, point in enumerate(points)
        )
        title = ", ".join(filter(None, [trials[best_index].title, fold_name]))
        logger.info(f"{title}: selected {points[best_index]}, with dev macro F1 {max(scores):.3f}.")
    for trial in trials:
        trial.delete_weights({name for name, plan in selection.plans.items() if plan.spec != trial.plan.spec})
    return selection
