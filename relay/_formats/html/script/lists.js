// Lists and tables that hold only the rows in view.

const ROW = 24;

class VirtualList {
  /** `reserved` is the height of a heading that stays at the top of `box`. */
  constructor(box, render, reserved = 0) {
    Object.assign(this, { box, render, reserved, items: [], nodes: new Map(), spacer: el("div", "spacer") });
    box.append(this.spacer);
    box.addEventListener("scroll", () => this.fill(), { passive: true });
    new ResizeObserver(() => this.fill()).observe(box);
  }

  set(items) {
    this.items = items;
    this.spacer.style.height = `${items.length * ROW}px`;
    this.redraw();
  }

  redraw() {
    this.nodes.clear();
    this.spacer.replaceChildren();
    this.fill();
  }

  fill() {
    const first = Math.max(Math.floor(this.box.scrollTop / ROW) - 4, 0);
    const end = Math.min(first + Math.ceil(this.box.clientHeight / ROW) + 9, this.items.length);
    for (const [index, node] of this.nodes) {
      if (index < first || index >= end) this.nodes.delete(index) && node.remove();
    }
    let next = null;
    for (let index = end - 1; index >= first; next = this.nodes.get(index--)) {
      if (this.nodes.has(index)) continue;
      const node = this.render(this.items[index]);
      node.style.top = `${index * ROW}px`;
      this.nodes.set(index, this.spacer.insertBefore(node, next));
    }
  }

  reveal(item) {
    const top = this.items.indexOf(item) * ROW, height = this.box.clientHeight - this.reserved;
    if (top >= 0 && (top < this.box.scrollTop || top + ROW > this.box.scrollTop + height)) {
      this.box.scrollTop = top - height / 2;
    }
    this.redraw();
  }

  /** The item `by` rows from `item`, or the nearest that there is. */
  beside(item, by) {
    return this.items[Math.min(Math.max(this.items.indexOf(item) + by, 0), this.items.length - 1)];
  }
}

/**
 * Each column has a `title`, a `width` for the grid, an item's `value` to sort by, and if that is
 * not fit to show, a `cell`. Those that are `numeric` sort with the largest first.
 */
class Table extends VirtualList {
  #all = [];
  #sorting = null;

  constructor(box, columns, { isChosen, choose }) {
    super(box, (item) => {
      const cells = columns.map(({ cell, value, numeric }) =>
        Object.assign(el("div", numeric && "numeric", ...[(cell ?? value)(item)].flat()), { role: "gridcell" }));
      const node = el("div", `line${isChosen(item) ? " chosen" : ""}`, ...cells);
      return Object.assign(node, { role: "row", ariaSelected: String(isChosen(item)), onclick: () => choose(item) });
    }, ROW);
    this.headings = new Map(columns.map((column) =>
      [column, button(column.numeric && "numeric", column.title, () => this.#sortBy(column))]));
    box.prepend(el("div", "line heading", ...this.headings.values()));
    box.style.setProperty("--columns", columns.map((it) => it.width).join(" "));
    box.style.setProperty("--least", `${columns.reduce((sum, it) => sum + parseInt(it.width.match(/\d+/)), 0)}px`);
  }

  #sortBy(column) {
    const isAgain = this.#sorting?.column === column;
    this.#sorting = { column, sign: isAgain ? -this.#sorting.sign : column.numeric ? -1 : 1 };
    for (const [each, heading] of this.headings) {
      heading.ariaSort = each !== column ? null : this.#sorting.sign > 0 ? "ascending" : "descending";
    }
    this.box.scrollTop = 0;
    this.set(this.#all);
  }

  set(items) {
    this.#all = items;
    const { column, sign } = this.#sorting ?? {};
    const keyed = column && items.map((item) => [column.value(item), item]);
    // Whichever way the rest go, what is unknown comes last.
    keyed?.sort(([a], [b]) => (a == null) - (b == null) || sign * ((a > b) - (a < b)));
    super.set(keyed?.map(([, item]) => item) ?? items);
  }
}
