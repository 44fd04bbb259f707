// The address is the only state, as in #posts-0?wrong=A&right=B&page=2. Controls change it, and the page follows it.
const PAGE_SIZE = 20;

function parseAddress() {
  const [, id, query] = location.hash.match(/^#?([^?]*)\??(.*)/);
  return { id, parameters: Object.fromEntries(new URLSearchParams(query)) };
}

class PostBrowser {
  constructor(section, data) {
    Object.assign(this, { section, data, form: section.querySelector("form"), dialog: section.querySelector("dialog") });
    for (const [name, options] of Object.entries(listFilterOptions(data))) {
      for (const option of options) this.form.elements[name].add(new Option(option, option));
    }
    this.form.oninput = (event) => this.handleInput(event.target.name);
    this.form.onsubmit = (event) => event.preventDefault();
    section.querySelector("[name=download]").onclick = () => downloadRows(data, this.rows);
    section.querySelector("[name=close]").onclick = () => this.dialog.close();
    this.dialog.onclick = (event) => event.target === this.dialog && this.dialog.close();
    this.dialog.onclose = () => parseAddress().parameters.image && navigate(this.formatAddress(this.view));
  }

  formatAddress(parameters) {
    const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)).toString();
    return `#${this.section.id}${query && "?"}${query}`;
  }

  readFilters() {
    return Object.fromEntries(new FormData(this.form));
  }

  // Consecutive keystrokes in the search box share one history entry.
  handleInput(controlName) {
    const isTyping = controlName === "query" && history.state?.controlName === "query";
    navigate(this.formatAddress(this.readFilters()), { controlName }, isTyping);
  }

  render({ post, page, image, ...filters }) {
    // A menu ignores a value that it lacks, so the filters are read back from the form.
    for (const control of this.form.elements) {
      const value = filters[control.name] ?? "";
      if (control.value !== value) control.value = value;
      if (control.selectedIndex < 0) control.selectedIndex = 0;
    }
    const view = { ...this.readFilters(), post, page };
    if (JSON.stringify(view) !== JSON.stringify(this.view)) this.renderList((this.view = view));
    this.renderDialog(getImageUrl(this.data, this.data.columns.key.indexOf(image)));
  }

  renderList(view) {
    const { data, section } = this;
    const rows = (this.rows = selectRows(data, view));
    const pageCount = Math.ceil(rows.length / PAGE_SIZE);
    const page = Math.max(1, Math.min(parseInt(view.page) || 1, pageCount));
    const start = (page - 1) * PAGE_SIZE;
    const highlight = createHighlighter(parseQuery(view.query));
    const posts = rows.slice(start, start + PAGE_SIZE).map((row) => renderPost(data, row, {
      postAddress: this.formatAddress({ post: getPostName(data, row) }),
      imageAddress: this.formatAddress({ ...view, image: data.columns.key[row] }),
      highlight,
    }));
    section.querySelector(".posts").replaceChildren(...posts);
    const [first, last, total] = [start + 1, start + posts.length, rows.length].map((count) => count.toLocaleString("en"));
    section.querySelector("[role=status]").textContent = rows.length ? `${first} to ${last} of ${total}` : "No post matches";
    section.querySelector(".reset").hidden = rows.length === data.gold.length;
    section.querySelector("[name=download]").disabled = !rows.length;
    const links = [["← Previous", page - 1, "prev"], ["Next →", page + 1, "next"]]
      .filter(([, number]) => number >= 1 && number <= pageCount);
    for (const pager of section.querySelectorAll(".pager")) {
      pager.replaceChildren(...links.map(([title, number, rel]) =>
        createElement("a", { rel, href: this.formatAddress({ ...view, page: number }) }, title)));
    }
  }

  renderDialog(imageUrl) {
    if (!imageUrl) return this.dialog.close();
    this.dialog.querySelector(".scroll").replaceChildren(createImage(imageUrl));
    if (!this.dialog.open) this.dialog.showModal();
  }

  scrollToView({ post, page, image }, isFirstRender) {
    if (image && !isFirstRender) return;
    const toolbar = this.section.querySelector(".toolbar");
    (post || page ? toolbar : this.section).scrollIntoView();
    if (post || page) toolbar.focus({ preventScroll: true });
  }
}

function navigate(address, state = {}, replacesEntry = false) {
  history[replacesEntry ? "replaceState" : "pushState"](state, "", address);
  renderAddress();
}

// A history entry without a state was reached by a link. In any other, the browser restores the scroll position.
function renderAddress(isFirstRender = false) {
  const { id, parameters } = parseAddress();
  for (const browser of browsers) browser.render(browser.section.id === id ? parameters : {});
  const target = id && document.getElementById(id);
  if (target instanceof HTMLDetailsElement) target.open = true;
  if (history.state) return;
  history.replaceState({}, "");
  browsers.find((browser) => browser.section === target)?.scrollToView(parameters, isFirstRender);
}

const browserData = JSON.parse(document.getElementById("data").textContent);
const browsers = browserData.map((data, index) => {
  const imageNodes = document.getElementById(`images-${index}`).childNodes;
  return new PostBrowser(document.getElementById(`posts-${index}`), { ...data, imageNodes });
});
for (const details of document.querySelectorAll("details")) {
  details.ontoggle = () => {
    if (details.open && parseAddress().id !== details.id) navigate(`#${details.id}`);
  };
}
addEventListener("popstate", () => renderAddress());
renderAddress(true);
