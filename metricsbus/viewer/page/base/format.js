// Numbers and steps as people read them.

/** At least `digits` significant digits, and always the whole part: 12345.678 is "12,345.68". */
export function number(value, digits = 4) {
  if (value == null) return "no value";
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "inf" : "-inf";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-4 || size >= 1e21)) return value.toExponential(digits - 2);
  const precision =
    size >= 100 ? { maximumFractionDigits: Math.max(2, digits - 3) } : { maximumSignificantDigits: digits };
  return (value + 0).toLocaleString("en-US", precision);
}

export const signed = (value) => (value > 0 ? "+" : "") + number(value, 3);
export const percent = (share) =>
  `${(share * 100 + 0).toLocaleString("en-US", { maximumSignificantDigits: Math.abs(share) < 0.995 ? 2 : 3 })}%`;
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const cellText = (cell) => (cell == null ? "" : typeof cell === "number" ? number(cell, 5) : String(cell));

export function stepsText(from, to) {
  if (from == null) return to == null ? "all steps" : `steps up to ${number(to)}`;
  if (to == null) return `steps from ${number(from)}`;
  return from === to ? `step ${number(to)}` : `steps ${number(from)} to ${number(to)}`;
}
