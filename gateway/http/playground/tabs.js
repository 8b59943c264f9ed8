// The tab list, with ARIA's keys. The URL's fragment names the open tab, so it can be linked to.

export class Tabs {
  #tabs;
  #opened;
  current;

  constructor(list, opened) {
    this.#tabs = [...list.children];
    this.#opened = opened;
    for (const tab of this.#tabs) tab.addEventListener("click", () => this.#choose(tab));
    list.addEventListener("keydown", (event) => {
      const at = this.#tabs.indexOf(event.target);
      const next = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: -1 }[event.key];
      if (next === undefined || event.altKey || event.metaKey) return;
      event.preventDefault();
      this.#choose(this.#tabs.at(next % this.#tabs.length));
    });
    window.addEventListener("hashchange", () => this.openLinked());
  }

  openLinked() {
    const linked = this.#tabs.find((tab) => `#${panelId(tab)}` === location.hash);
    const open = linked ?? this.#tabs[0];
    for (const tab of this.#tabs) {
      tab.setAttribute("aria-selected", tab === open);
      tab.tabIndex = tab === open ? 0 : -1;
      document.getElementById(panelId(tab)).hidden = tab !== open;
    }
    this.current = panelId(open);
    this.#opened();
  }

  #choose(tab) {
    history.replaceState(null, "", `#${panelId(tab)}`);
    this.openLinked();
    tab.focus();
  }
}

const panelId = (tab) => tab.getAttribute("aria-controls");
