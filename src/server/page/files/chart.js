// A chart of one value for each of the last seconds, oldest first.

import { svgElement } from "./dom.js";

const MARGIN = { left: 44, top: 6, bottom: 16 };

// The least number at or above `value` whose half is also round.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value * (1 - 1e-9));
}

// `spell` writes a value. With `dots`, a second may have no value, which is NaN.
export function drawChart(svg, values, { spell, leastTop, dots = false }) {
  const { width, height } = svg.getBoundingClientRect();
  const peak = Math.max(0, ...values.filter(Number.isFinite));
  const top = roundUp(Math.max(peak, leastTop));
  const x = (index) => MARGIN.left + ((width - MARGIN.left) * index) / (values.length - 1);
  const y = (value) => MARGIN.top + (height - MARGIN.top - MARGIN.bottom) * (1 - value / top);
  const label = (text, x, y, anchor) => svgElement("text", { x, y, "text-anchor": anchor }, text);

  const parts = [0, top / 2, top].flatMap((value) => [
    svgElement("line", { x1: MARGIN.left, x2: width, y1: y(value), y2: y(value) }),
    label(value ? spell(value) : "0", MARGIN.left - 6, y(value) + 3, "end"),
  ]);
  parts.push(label(`${values.length / 60} min ago`, MARGIN.left, height - 1, "start"));
  parts.push(label("now", width, height - 1, "end"));
  if (dots) {
    values.forEach((value, i) => {
      if (Number.isFinite(value)) parts.push(svgElement("circle", { cx: x(i), cy: y(value), r: 2 }));
    });
  } else {
    const points = values.map((value, i) => `${x(i)},${y(value)}`).join(" ");
    parts.push(svgElement("polygon", { points: `${x(0)},${y(0)} ${points} ${width},${y(0)}` }));
    parts.push(svgElement("polyline", { points }));
  }
  svg.setAttribute("aria-label", `The peak was ${spell(peak)}.`);
  svg.replaceChildren(...parts);
}
