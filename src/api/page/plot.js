// Plots the last minute of a card's time series.

/**
 * @type {(intervals: Interval[]) => [ms: number, value: number][][]} Splits `intervals` at gaps
 * into lists of points.
 */
const splitAtGaps = (intervals) => {
  /** @type {[number, number][][]} */
  const segments = [];
  intervals.forEach(({ fromMs, toMs, value }, index) => {
    if (intervals[index - 1]?.toMs !== fromMs) segments.push([[fromMs, value]]);
    segments[segments.length - 1].push([toMs, value]);
  });
  return segments;
};

/** @type {(lines: Line[], unit: string, nowMs: number) => Element} */
const renderPlot = (lines, unit, nowMs) => {
  const maxValue = Math.max(1, ...lines.flatMap(({ intervals }) => intervals.map(({ value }) => value)));
  const powerOfTen = 10 ** Math.floor(Math.log10(maxValue));
  const axisMax = powerOfTen * ([1.5, 2, 3, 5, 8, 10].find((step) => step * powerOfTen > maxValue) ?? 10);
  const nonZeroLines = lines.filter(({ intervals }) => intervals.some(({ value }) => value > 0));
  const shapes = nonZeroLines.flatMap(({ severity, intervals }) =>
    splitAtGaps(intervals).flatMap((points) => {
      const coordinates = points.map(([ms, value]) => [1000 * (1 - (nowMs - ms) / HISTORY_MS), 99 - (98 * value) / axisMax]);
      const area = [[coordinates[0][0], 100], ...coordinates, [coordinates[coordinates.length - 1][0], 100]];
      return [createElement("polygon", { class: severity, points: area.join(" ") }), createElement("polyline", { class: severity, points: coordinates.join(" ") })];
    }),
  );
  const label = `${unit} over the last minute`;
  return createElement("div", { class: "plot" },
    createElement("span", { class: "note" }, `${formatCompact(axisMax)} ${unit}`),
    createElement("svg", { viewBox: "0 0 1000 100", preserveAspectRatio: "none", role: "img", "aria-label": label }, ...shapes),
    createElement("div", { class: "axis note" }, createElement("span", {}, "1 minute ago"), createElement("span", {}, "now")));
};
