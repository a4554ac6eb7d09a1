// New examples would move what is being read, so they wait until the reader asks.

import { fill, h } from "base/dom";
import { number } from "base/format";
import { refresh, remember } from "base/route";
import { follow } from "data/runs";
import { ask, isLive } from "data/source";

/**
 * `countIn` counts the rows of a table that bear on the view. `shown` is their number in the view, if that is not all
 * of them. With `atOnce`, for a view that has nothing to move, it is refreshed without asking.
 */
export function newRowsNotice(tables, countIn, { shown, atOnce } = {}) {
  if (!isLive) return null;
  const node = h("span");
  const total = (latest) => latest.reduce((sum, table) => sum + countIn(table), 0);
  const before = shown ?? total(tables);
  function takeThem() {
    remember({ upto: null });
    refresh();
  }
  function update(latest) {
    const more = total(latest) - before;
    if (more !== 0 && atOnce && node.isConnected) return takeThem();
    fill(
      node,
      more !== 0 &&
        h(
          "button.fresh",
          { onclick: takeThem },
          more > 0 ? `${number(more)} new: refresh` : "The run changed: refresh",
        ),
    );
  }
  update(tables);
  return follow(node, async () => update(await Promise.all(tables.map((table) => ask("table", table.base)))));
}
