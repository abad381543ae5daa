// Numbers as the page shows them. One that is absent or not finite is a dash.

const orDash = (spell) => (value) => (Number.isFinite(value) ? spell(value) : "–");
const withDigits = (value, most) => value.toLocaleString("en", { maximumSignificantDigits: most });

export const count = orDash((value) => Math.round(value).toLocaleString("en"));

export const rate = orDash((value) => (value < 100 ? withDigits(value, 3) : count(value)));

export const factor = orDash((value) => `${value.toFixed(2)}×`);

export const compact = orDash((value) => value.toLocaleString("en", { notation: "compact" }));

// Only nothing reads as 0%.
export const percent = orDash((share) => (share > 0 && share < 0.01 ? "<1%" : `${Math.round(100 * share)}%`));

export const duration = orDash((seconds) =>
  seconds < 0.9995 ? `${withDigits(1000 * seconds, seconds < 0.1 ? 2 : 3)} ms` : `${withDigits(seconds, 3)} s`,
);

export const bytes = orDash((size) => {
  const units = ["bytes", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(size || 1) / 10), units.length - 1);
  return `${rate(size / 1024 ** power)} ${units[power]}`;
});

export function ago(seconds) {
  const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([each]) => seconds >= each) ?? [1, "s"];
  return `${Math.floor(seconds / length)} ${unit} ago`;
}
