// One example's numbers and texts, and several examples side by side.

import { menu } from "base/controls";
import { h } from "base/dom";
import { changed, go, here, link } from "base/route";
import { PLACES } from "data/examples";
import { isReward, TEXTS } from "data/select";
import { conversation, folded, picture, prose } from "reading/conversation";
import { shownValue } from "reading/sheet";
import { colouredTokens, scaleKey, scoresIn } from "reading/tokens";

const GENERATED = TEXTS.slice(1);
const LEADING = ["correct", "reward", "margin", "advantage"];
const SHORTEST_PASSAGE = 60;

const own = (holder, name) => (holder && Object.hasOwn(holder, name) ? holder[name] : null);
const isPassage = (row, name) =>
  TEXTS.includes(name) || own(row.contents, name) || row.cells.get(name).length > SHORTEST_PASSAGE;

/** The columns that are read as text: the prompt, the answers, then any others. */
export function passagesOf(row) {
  const names = [...row.cells.keys()].filter((name) => isPassage(row, name));
  return [...TEXTS.filter((name) => names.includes(name)), ...names.filter((name) => !TEXTS.includes(name))];
}

export function facts(table, row, search, isWanted = () => true) {
  const isFact = (name) => (row.cells.has(name) ? !isPassage(row, name) && !PLACES.includes(name) : isReward(name));
  const names = table.columns.map(({ name }) => name).filter((name) => isFact(name) && isWanted(name));
  names.sort((a, b) => LEADING.includes(b) - LEADING.includes(a));
  return h(
    "dl.facts",
    {},
    names.map((name) => h("div", {}, h("dt", {}, name), h("dd", {}, shownValue(name, row.cells.get(name), search)))),
  );
}

/** The score that colours some rows' tokens, if any, and the control that chooses it. */
export function colouring(rows) {
  const scores = scoresIn(rows.flatMap((row) => Object.values(row.tokens ?? {})));
  if (!scores.length) return { score: null, control: null };
  // Colours would flatten a conversation with tools, so there they wait to be asked for.
  const isRich = rows.some((row) => GENERATED.some((name) => own(row.contents, name)?.messages?.length > 1));
  const wanted = here().params.colour ?? (isRich ? "nothing" : scores[0][0]);
  const score = scores.find(([name]) => name === wanted)?.[0];
  const choices = menu("Colour tokens by", [...scores, ["nothing", "nothing"]], score ?? "nothing", (name) =>
    go(changed({ colour: name })),
  );
  return { score, control: [choices, score && scaleKey(score)] };
}

export function passage(row, name, { score, search }) {
  const [text, content, view] = [String(row.cells.get(name) ?? ""), own(row.contents, name), own(row.tokens, name)];
  const isGenerated = GENERATED.includes(name);
  const plain = (...body) => h(`article.turn.${isGenerated ? "own" : "given"}`, {}, h("div.said", {}, body));
  let body;
  if (score && view) body = plain(colouredTokens(view, score, search));
  else if (content?.messages) body = conversation(content, isGenerated, search);
  else if (isGenerated) body = plain(prose(text, search, content?.environment));
  else body = plain(folded(text, prose(text, search), search), Object.values(content?.images ?? {}).map(picture));
  return h("section.passage", { "data-column": name }, h("h2", {}, name), body);
}

/** Rows in columns, the best first. What they all share, such as a group's prompt, is shown once above them. */
export function sideBySide(table, rows, options) {
  const isShared = (name) => rows.every((row) => Object.is(row.cells.get(name), rows[0].cells.get(name)));
  const shared = passagesOf(rows[0]).filter((name) => isShared(name) && !GENERATED.includes(name));
  const scoreOf = (row) => (Number.isNaN(Number(row.cells.get(table.score))) ? -Infinity : row.cells.get(table.score));
  return [
    shared.map((name) => passage(rows[0], name, options)),
    h(
      "div.columns",
      {},
      rows
        .toSorted((a, b) => scoreOf(b) - scoreOf(a))
        .map((row) =>
          h(
            `section.card.member.${row.id === options.id ? "chosen" : ""}`,
            {},
            h("a.open", { href: link("example", { ...table.base, id: row.id }) }, "Open →"),
            facts(table, row, options.search, (name) => LEADING.includes(name) || !isShared(name)),
            passagesOf(row)
              .filter((name) => !shared.includes(name))
              .map((name) => passage(row, name, options)),
          ),
        ),
    ),
  ];
}
