// The page's one way to its data: ask(question, details). The answer comes from this file or from the server.

import { askFile } from "data/file";

export const isLive = !document.getElementById("contents");

let waiting = 0;

/** While any question but a background one is open, the page shows that it is waiting. */
export async function ask(question, details = {}, isBackground = question === "runs" || question === "findings") {
  if (!isBackground) document.body.dataset.waiting = ++waiting;
  try {
    return await (isLive ? askServer : askFile)(question, details);
  } finally {
    if (!isBackground) document.body.dataset.waiting = --waiting;
  }
}

async function askServer(question, details) {
  const query = new URLSearchParams({
    token: new URLSearchParams(location.search).get("token"),
    details: JSON.stringify(details, (_, value) => value ?? undefined),
  });
  const response = await fetch(`api/${question}?${query}`).catch(() => {
    throw new Error("The server does not answer. Has it been stopped?");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}
