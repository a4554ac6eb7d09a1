// Keeps the reader's place in each entry of the browser's history.

const main = document.querySelector("main");
const places = new Map();
let shownEntry = null;
/** The place to return to. Parts of a view arrive late and move the rest, so it is held until the reader acts. */
let held = null;

function returnToHeld() {
  if (!held) return;
  scrollTo(0, held.top);
  main.querySelector(".sheet")?.scrollTo(held.left, 0);
}

history.scrollRestoration = "manual";
new ResizeObserver(returnToHeld).observe(main);
for (const event of ["wheel", "touchstart", "pointerdown", "keydown"]) {
  addEventListener(event, () => (held = null), { passive: true, capture: true });
}

export function leavePlace() {
  if (shownEntry) places.set(shownEntry, held ?? { top: scrollY, left: main.querySelector(".sheet")?.scrollLeft ?? 0 });
  held = null;
}

/** Call when the new view is on the page. One that is new to the reader opens at its top, or at what it picks out. */
export function takePlace() {
  if (!history.state) history.replaceState(`${Date.now()} ${Math.random()}`, "");
  shownEntry = history.state;
  const place = places.get(shownEntry);
  held = place && (place.top || place.left) ? place : null;
  scrollTo(0, 0);
  returnToHeld();
  if (!place) main.querySelector(".view-example mark, .picked")?.scrollIntoView({ block: "center" });
}
