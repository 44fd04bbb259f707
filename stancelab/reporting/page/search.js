// A search term matches whole words, except in the scripts that do not put spaces between words.
const UNSPACED_SCRIPTS = ["Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan"];
const WORD_CHARACTER =
  `[[\\p{L}\\p{N}\\p{M}]--[${UNSPACED_SCRIPTS.map((script) => `\\p{scx=${script}}`).join("")}]]`;
const [STARTS_WORD, ENDS_WORD] = [`^${WORD_CHARACTER}`, `${WORD_CHARACTER}$`].map((source) => new RegExp(source, "v"));

// Returns the source of a regular expression for each word, prefix* and "quoted phrase" of the query.
function parseQuery(query) {
  return [...query.matchAll(/["“”]([^"“”]+)["“”]|\S+/g)].flatMap(([token, phrase]) => {
    const term = (phrase ?? token).trim();
    const text = term.replace(/\*$/, "");
    if (!text) return [];
    const literal = text.split(/\s+/).map(RegExp.escape).join("\\s+");
    // The literal precedes the lookbehind so that the engine can scan for it.
    const start = STARTS_WORD.test(text) ? `(?<!${WORD_CHARACTER}${literal})` : "";
    const end = text === term && ENDS_WORD.test(text) ? `(?!${WORD_CHARACTER})` : "";
    return [literal + start + end];
  });
}

// Returns a predicate that is true of a list of texts if every term is in at least one of them.
function createSearchPredicate(terms) {
  const patterns = terms.map((term) => new RegExp(term, "iv"));
  return (texts) => patterns.every((pattern) => texts.some((text) => pattern.test(text)));
}

// Returns a function that splits a text into strings and a <mark> for each match.
function createHighlighter(terms) {
  if (!terms.length) return (text) => [text];
  const pattern = new RegExp(`(${terms.join("|")})`, "iv");
  return (text) => text.split(pattern).map((part, index) => (index % 2 ? createElement("mark", {}, part) : part));
}
