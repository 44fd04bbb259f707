const isCorrect = (data, system, row) => system.predictions[row] === data.gold[row];
const getPredictedLabel = (data, system, row) => data.labels[system.predictions[row]] ?? data.noAnswer;
const getPostName = (data, row) => data.columns.id[row] || data.columns.key[row];

const POST_KINDS = {
  "systems disagree": (data, row) => data.systems.some((system) => system.predictions[row] !== data.systems[0].predictions[row]),
  "every system is wrong": (data, row) => !data.systems.some((system) => isCorrect(data, system, row)),
  "every system is right": (data, row) => data.systems.every((system) => isCorrect(data, system, row)),
  "with attention weights": (data, row) => row in data.explanations,
};

// Returns the options of each menu of the form, by its name.
function listFilterOptions(data) {
  const systemNames = data.systems.map((system) => system.name);
  const hasExplanations = Object.keys(data.explanations).length > 0;
  return {
    wrong: systemNames,
    right: systemNames,
    target: [...new Set(data.columns.target)].sort(new Intl.Collator().compare),
    gold: data.labels,
    system: systemNames,
    predicted: [...data.labels, data.noAnswer],
    show: Object.keys(POST_KINDS).filter((kind) => hasExplanations || kind !== "with attention weights"),
  };
}

// Returns the indices of the rows that pass every filter. `filters` has the form's values, and may have a `post`.
function selectRows(data, filters) {
  const findSystem = (name) => data.systems.find((system) => system.name === name);
  const [wrongSystem, rightSystem] = [filters.wrong, filters.right].map(findSystem);
  const predictors = filters.system ? [findSystem(filters.system)] : data.systems;
  const matchesQuery = createSearchPredicate(parseQuery(filters.query));
  const searchedColumns = [data.columns.id, data.columns.text, ...data.fields.map((field) => field.cells)];
  const predicates = {
    post: (row) => getPostName(data, row) === filters.post,
    wrong: (row) => !isCorrect(data, wrongSystem, row),
    right: (row) => isCorrect(data, rightSystem, row),
    target: (row) => data.columns.target[row] === filters.target,
    gold: (row) => data.labels[data.gold[row]] === filters.gold,
    predicted: (row) => predictors.some((system) => getPredictedLabel(data, system, row) === filters.predicted),
    show: (row) => POST_KINDS[filters.show](data, row),
    query: (row) => matchesQuery(searchedColumns.map((cells) => cells[row])),
  };
  const activeNames = Object.keys(predicates).filter((name) => filters[name]);
  return activeNames.reduce((rows, name) => rows.filter(predicates[name]), [...data.gold.keys()]);
}
