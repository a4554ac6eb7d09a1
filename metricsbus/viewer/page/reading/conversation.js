// A chat, turn by turn. What the model wrote has a coloured edge; everything else is grey.

import { h } from "base/dom";
import { counted } from "base/format";
import { hasMatch, marked, markedPieces } from "base/text";

/** Text that the model did not write is folded past this many characters or lines. */
const [FOLDED_CHARACTERS, FOLDED_LINES] = [700, 9];
const FEWEST_OUTLINED = 6;

/** Text that the reader can unfold. It starts unfolded if the search matches in it. */
export function folded(text, node, search) {
  if ((text.length <= FOLDED_CHARACTERS && text.split("\n").length <= FOLDED_LINES) || hasMatch(text, search))
    return node;
  const holder = h("div.folded", {}, node);
  const label = `Show all ${counted(text.length, "character")}`;
  const onclick = ({ target }) => (target.textContent = holder.classList.toggle("folded") ? label : "Show less");
  return [holder, h("button.unfold", { onclick }, label)];
}

/** Plain text. `spans` are the ranges, in characters, that an environment wrote; <think> tags set reasoning apart. */
export function prose(text, search, spans = []) {
  const characters = spans.length ? [...text] : [];
  const edges = [0, ...spans.flat(), characters.length];
  const stretches = spans.length ? edges.slice(1).map((end, i) => characters.slice(edges[i], end).join("")) : [text];
  const pieces = stretches.flatMap((stretch, i) =>
    i % 2
      ? [[stretch, "environment"]]
      : stretch.split(/(<think>.*?(?:<\/think>|$))/s).map((part, j) => [part, j % 2 ? "reasoning" : ""]),
  );
  const parts = markedPieces(
    pieces.map(([piece]) => piece),
    search,
  );
  return h(
    "div.prose",
    {},
    pieces.map(([, kind], i) => (kind ? h(`span.${kind}`, {}, parts[i]) : parts[i])),
  );
}

export const picture = (jpeg) => h("img", { src: `data:image/jpeg;base64,${jpeg}`, alt: "A picture from the example" });

/** JSON text as its value, with each number spelled as it was. Anything else stays as it is. */
function parsed(value) {
  try {
    return JSON.parse(value, (_, item, context) =>
      typeof item === "number" && JSON.rawJSON ? JSON.rawJSON(context.source) : item,
    );
  } catch {
    return value;
  }
}

const asText = (value) =>
  typeof value === "string"
    ? value
    : JSON.stringify(value, null, 1)
        .replace(/([[{])\n *|\n *([\]}])/g, "$1$2")
        .replace(/\n */g, " ");

/** A tool's arguments or result: a line for each field, if it has fields. */
function fields(given, search) {
  const value = typeof given === "string" && /^\s*[[{]/.test(given) ? parsed(given) : given;
  const entries = value && typeof value === "object" ? Object.entries(value) : [];
  // Laying the fields out must not hide a match that runs across them.
  const hidesMatch = hasMatch(asText(given), search) && !entries.flat().some((part) => hasMatch(asText(part), search));
  if (!entries.length || hidesMatch) return h("div.code", {}, marked(asText(given), search));
  return h(
    "dl.code",
    {},
    entries.map(([name, item]) => [h("dt", {}, marked(name, search)), h("dd", {}, marked(asText(item), search))]),
  );
}

function block(part, isToolResult, images, search) {
  if (part?.type === "image" && Object.hasOwn(images, part.hash)) return picture(images[part.hash]);
  const isTextBlock = part?.type === "text" && typeof part.text === "string";
  const value = isTextBlock ? part.text : part;
  return typeof value === "string" && !isToolResult ? prose(value, search) : fields(value, search);
}

function call(given, search) {
  const { name, arguments: values } = given?.function ?? given ?? {};
  const hasArguments = values != null && !["", "{}"].includes(asText(values));
  return h(
    "div.call",
    {},
    h("div", {}, h("span.soft", {}, "calls "), h("b", {}, marked(asText(name ?? given), search))),
    hasArguments && fields(values, search),
  );
}

function turn(message, number, { isOwn, hasFailed, images, search }) {
  const parts = (Array.isArray(message.content) ? message.content : [message.content]).filter(
    (part) => part != null && part !== "",
  );
  const body = h(
    "div",
    {},
    parts.map((part) => block(part, message.role === "tool", images, search)),
  );
  const reasoning = [message.reasoning_content, message.thinking].filter(Boolean);
  const kind = hasFailed ? "failed" : isOwn ? "own" : "given";
  return h(
    `article.turn.${kind}`,
    { "data-role": message.role },
    h(
      "div.speaker",
      {},
      h("b", {}, message.role),
      hasFailed && h("span.outcome.wrong", {}, "error"),
      h("small", {}, number),
    ),
    h(
      "div.said",
      {},
      message.name != null && h("div.soft.code", {}, asText(message.name)),
      reasoning.map((text) => h("div.reasoning", {}, h("small", {}, "reasoning"), prose(asText(text), search))),
      isOwn || body.querySelector("img") ? body : folded(parts.map(asText).join("\n"), body, search),
      !parts.length && message.role === "tool" && h("small", {}, "The result is empty."),
      (message.tool_calls ?? []).map((each) => call(each, search)),
    ),
  );
}

/** In a prompt, even the assistant's turns are not the model's own. */
export function conversation({ messages, errors, images }, isGenerated, search) {
  const turns = messages.map((message, index) =>
    turn(message, messages.length > 1 && index + 1, {
      isOwn: isGenerated && message.role === "assistant",
      hasFailed: errors.includes(index),
      images,
      search,
    }),
  );
  const jump = (node, index) =>
    h(`button.${node.classList[1]}`, {
      title: `${index + 1}: ${messages[index].role}`,
      "data-role": messages[index].role,
      "data-match": Boolean(node.querySelector("mark")),
      onclick: () => node.scrollIntoView({ block: "start" }),
    });
  return [
    turns.length >= FEWEST_OUTLINED &&
      h("nav.outline", { "aria-label": "Turns" }, turns.map(jump), h("small", {}, counted(turns.length, "message"))),
    turns,
  ];
}
