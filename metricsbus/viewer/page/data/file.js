// Answers from the report's own contents. Each part is unpacked when it is first needed.

import { cached } from "base/dom";
import { cellsOf, matching, sorted, tally } from "data/select";

const unpacked = new Map();

function unpack(id) {
  return cached(unpacked, id, () => {
    const text = atob(document.getElementById(id).textContent);
    const bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
  });
}

const keyOf = (question, details) =>
  JSON.stringify([
    question,
    Object.entries(details)
      .filter(([, value]) => value != null)
      .sort(),
  ]);

let answers;

/** The file holds ready answers to every question but those about examples, which have too many forms. */
export async function askFile(question, details) {
  if (question === "examples") return examples(details);
  if (question === "tally") return tally(await rowsFor(details));
  const contents = await unpack("contents");
  answers ??= new Map(contents.answers.map(([name, given, id]) => [keyOf(name, given), id]));
  const id = answers.get(keyOf(question, details));
  if (!id) throw new Error("This file does not hold that part of the run. The live viewer has everything.");
  return unpack(id);
}

const prepared = new Map();

function rowsOf(pack) {
  return cached(prepared, pack.rows, async () =>
    (await unpack(pack.rows)).map((row, index) => ({ ...row, values: cellsOf(row), pack, index })),
  );
}

async function rowsFor(query) {
  const { packs } = await unpack("contents");
  const wanted = packs.filter(
    ({ run, table, split, step }) =>
      run === query.run &&
      table === query.table &&
      (query.splits?.includes(split) ?? true) &&
      step >= (query.first_step ?? step) &&
      step <= (query.last_step ?? step),
  );
  return matching((await Promise.all(wanted.map(rowsOf))).flat(), query);
}

async function examples(query) {
  const all = sorted(await rowsFor(query), query);
  const rows = all.slice(query.offset ?? 0, (query.offset ?? 0) + query.limit);
  const withTokens = async (row) => ({ ...row, tokens: row.pack.tokens && (await unpack(row.pack.tokens))[row.index] });
  return { total: all.length, rows: query.whole ? await Promise.all(rows.map(withTokens)) : rows };
}
