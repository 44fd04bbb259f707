// Posts and replies are inserted as text nodes only, never as HTML.
function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat().filter(Boolean)) element.append(child);
  return element;
}

const createNote = (...children) => createElement("p", { className: "note" }, ...children);
const isolateText = (text) => createElement("bdi", {}, text);
const getImageUrl = (data, row) => data.imageNodes[data.imageIndices[row]]?.data;
const createImage = (src, alt = "The post's image") => createElement("img", { src, alt });

function renderField(title, source, content) {
  return createElement("div", { className: "field" },
    createNote(createElement("b", {}, isolateText(title)), source && ` (${source})`),
    createElement("p", { dir: "auto" }, content));
}

function renderTokenAttention(explanation) {
  const spans = explanation.words.map(([token, weight]) =>
    createElement("span", { style: `background: rgb(255 170 0 / ${weight * 0.6})` }, token));
  return renderField(`Attention of ${explanation.system}`, "", spans);
}

function renderPatchAttention(explanation) {
  const gridSize = Math.sqrt(explanation.patches.length);
  const canvas = createElement("canvas", { width: gridSize, height: gridSize });
  const context = canvas.getContext("2d");
  explanation.patches.forEach((weight, patchIndex) => {
    context.fillStyle = `rgb(0 0 0 / ${0.75 * (1 - Math.sqrt(weight))})`;
    context.fillRect(patchIndex % gridSize, Math.floor(patchIndex / gridSize), 1, 1);
  });
  const caption = "Brighter patches have higher attention weights.";
  return [createElement("div", { className: "patches" }, createImage(explanation.picture, caption), canvas), createNote(caption)];
}

function renderImages(data, row, imageAddress) {
  if (data.imageIndices[row] === null) return null;
  const [url, explanation] = [getImageUrl(data, row), data.explanations[row]];
  return createElement("div", { className: "images" },
    url ? createElement("a", { className: "enlarge", href: imageAddress }, createImage(url, "Enlarge the post's image"))
      : createNote("The image could not be found."),
    explanation?.picture && renderPatchAttention(explanation));
}

function renderPrediction(data, system, row) {
  const [className, symbol] = isCorrect(data, system, row) ? ["correct", "✓ "] : ["incorrect", "✗ "];
  const hasConfidence = system.confidence && system.predictions[row] >= 0;
  const gates = Object.entries(system.gates ?? {}).map(([expert, weights]) => `${expert} ${weights[row]}`);
  return createElement("tr", {},
    createElement("td", {}, isolateText(system.title), gates.length && createNote(`gates: ${gates.join(", ")}`)),
    createElement("td", { className },
      symbol, isolateText(getPredictedLabel(data, system, row)),
      hasConfidence && ` ${Math.round(100 * system.confidence[row])}%`,
      system.seedCount && createNote(`${system.correctSeedCounts[row]} of ${system.seedCount} seeds right`)));
}

function renderPost(data, row, { postAddress, imageAddress, highlight }) {
  const explanation = data.explanations[row];
  return createElement("div", { className: "post" },
    renderImages(data, row, imageAddress),
    createElement("div", { className: "texts" },
      createNote(
        createElement("a", { href: postAddress }, isolateText(highlight(data.columns.id[row] || "Link"))),
        " · target: ", isolateText(data.columns.target[row]),
        " · gold: ", createElement("b", {}, isolateText(data.labels[data.gold[row]]))),
      createElement("p", { className: "text", dir: "auto" }, highlight(data.columns.text[row])),
      data.fields.map(({ title, source, cells }) => cells[row] && renderField(title, source, highlight(cells[row]))),
      explanation && renderTokenAttention(explanation)),
    createElement("table", {}, data.systems.map((system) => renderPrediction(data, system, row))));
}
