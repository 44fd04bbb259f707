"""The subcommands, in the order in which the help lists them. Each declares its arguments and prints its result."""

from stancelab.cli.commands import annotation, check, comparison, demo, generation, prediction, prevalence, training

COMMANDS = (
    demo.DEMO,
    check.CHECK,
    generation.GENERATE,
    generation.ZEROSHOT,
    training.TRAIN,
    prediction.COMBINE,
    prediction.SCORE,
    comparison.ABLATE,
    comparison.COMPARE,
    comparison.REPORT,
    training.RUN,
    prediction.PREDICT,
    annotation.SAMPLE,
    annotation.MERGE_LABELS,
    annotation.AGREEMENT,
    prevalence.PREVALENCE,
    training.EXPORT,
)
