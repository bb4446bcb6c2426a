// Draws each [data-chart] element with uPlot. pages/charts.py writes their data and options.
"use strict";

const IS_UTC = document.documentElement.dataset.zone === "UTC";
const DASH_PATTERNS = [[], [7, 3], [2, 3], [9, 3, 2, 3]];
const getColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const formatNumber = (value) => (value == null ? "–" : String(+value.toPrecision(Math.abs(value) < 1e3 ? 4 : 7)).replace("-", "−"));
const TIME_TICK_FORMATS = [
  [31536000, "{YYYY}", null, null, null, null, null, null, 1],
  [2419200, "{MMM}", "\n{YYYY}", null, null, null, null, null, 1],
  [86400, "{D} {MMM}", "\n{YYYY}", null, null, null, null, null, 1],
  [60, "{HH}:{mm}", "\n{D} {MMM}", null, "\n{D} {MMM}", null, null, null, 1],
  [1, "{HH}:{mm}:{ss}", null, null, null, null, null, null, 1],
  [0.001, "{mm}:{ss}.{fff}", null, null, null, null, null, null, 1],
];

function buildSeriesOptions(entry, styleIndex, spec) {
  const stroke = getColour(entry.tone ?? `series-${styleIndex % 6}`);
  const series = { label: entry.label, stroke, width: entry.dashed ? 1.8 : 1.3, points: { show: false }, value: (_, value) => formatNumber(value) };
  if (spec.heat) return { ...series, paths: () => null, width: 0, scale: "heat" };
  if (entry.edge) return { ...series, label: `${entry.label}, ${entry.edge}`, width: 0, class: "edge" };
  if (entry.dots) return { ...series, class: styleIndex % 2 ? "rings" : "dots", paths: () => null, points: { show: true, size: entry.tone ? 11 : 7, width: 1.5, fill: styleIndex % 2 ? getColour("card") : stroke } };
  const dash = (entry.dashed ? DASH_PATTERNS[1] : entry.tone ? [] : DASH_PATTERNS[styleIndex % 4]).map((length) => length * devicePixelRatio);
  return { ...series, dash, paths: entry.steps ? uPlot.paths.stepped({ align: 1 }) : undefined };
}

function drawOverlays(plot, spec) {
  const { ctx, bbox } = plot;
  const pixelRatio = devicePixelRatio;
  const right = bbox.left + bbox.width;
  const toCanvasX = (x) => Math.min(Math.max(plot.valToPos(x, "x", true), bbox.left), right);
  const drawLabel = (text, x, y, tone, align = "left") => {
    Object.assign(ctx, { textAlign: align, textBaseline: "bottom" });
    Object.assign(ctx, { strokeStyle: getColour("card"), lineWidth: 3 * pixelRatio, lineJoin: "round", fillStyle: getColour(tone) });
    ctx.strokeText(text, x, y);
    ctx.fillText(text, x, y);
  };
  ctx.save();
  ctx.setLineDash([]);
  ctx.font = `${11 * pixelRatio}px system-ui, sans-serif`;
  const labelRanges = [];
  for (const { start, end, tone } of spec.spans ?? []) {
    if (end < plot.scales.x.min || start > plot.scales.x.max) continue;
    const left = toCanvasX(start);
    const width = toCanvasX(end) - left;
    ctx.fillStyle = getColour(tone) + (width < 3 * pixelRatio ? "90" : "22");
    ctx.fillRect(left, bbox.top, Math.max(width, pixelRatio), bbox.height);
  }
  // The widest spans are labelled first, and a label that would overlap another is omitted.
  for (const { label, start, end, tone } of [...(spec.spans ?? [])].sort((a, b) => b.end - b.start - (a.end - a.start))) {
    const labelWidth = ctx.measureText(label).width + 6 * pixelRatio;
    const left = Math.min(toCanvasX(start), right - labelWidth);
    if (end < plot.scales.x.min || start > plot.scales.x.max || labelRanges.some(([a, b]) => left < b && left + labelWidth > a)) continue;
    drawLabel(label, left + 3 * pixelRatio, bbox.top + 13 * pixelRatio, tone);
    if (label) labelRanges.push([left, left + labelWidth]);
  }
  for (const { label, y, tone } of spec.levels ?? []) {
    const top = plot.valToPos(y, "y", true);
    ctx.fillStyle = getColour(tone);
    for (let x = bbox.left; x < right; x += 6 * pixelRatio) ctx.fillRect(x, top, 3 * pixelRatio, pixelRatio);
    drawLabel(label, bbox.left + 3 * pixelRatio, top - pixelRatio, tone);
  }
  const [xs, ...rows] = plot.data;
  const rowHeight = bbox.height / rows.length;
  for (const [row, values] of spec.heat ? rows.entries() : []) {
    ctx.fillStyle = getColour("accent");
    values.forEach((value, index) => {
      const left = Math.round(toCanvasX(xs[index]));
      ctx.globalAlpha = Math.min(Math.max(value / spec.heat, 0), 1);
      ctx.fillRect(left, bbox.top + row * rowHeight, Math.round(toCanvasX(xs[index + 1] ?? xs[index])) - left, rowHeight - pixelRatio);
    });
    ctx.globalAlpha = 1;
    drawLabel(spec.series[row].label, bbox.left - 6 * pixelRatio, bbox.top + (row + 0.5) * rowHeight + 6 * pixelRatio, "ink", "right");
  }
  ctx.restore();
}

const buildPlotData = (spec) => (spec.series.length ? uPlot.join(spec.series.map((entry) => [entry.x, entry.y])) : [[]]);

function drawChart(element, spec) {
  const levels = (spec.levels ?? []).map((level) => level.y);
  const axis = { stroke: getColour("faint"), font: "11px system-ui, sans-serif", grid: { stroke: getColour("line"), width: 1 }, ticks: { show: false } };
  const decadeGrid = { ...axis.grid, filter: (_, splits) => splits.map((split) => (split.toExponential(3).startsWith("1.000") ? split : null)) };
  const formatTicks = (_, splits) => splits.map((split) => (split == null ? null : formatNumber(split)));
  const measureAxisWidth = (_, labels) => 16 + 7 * Math.max(4, ...(labels ?? []).map((label) => label?.length ?? 0));
  const getYRange = (_, low, high) => {
    const values = [low, high, ...levels].filter((value) => value != null);
    const limits = [Math.min(...values), Math.max(...values)];
    if (spec.range || !values.length) return spec.range ?? [0.1, 1];
    const padding = Math.max((spec.leastSpan ?? 0) - (limits[1] - limits[0]), 0) / 2;
    return spec.logY ? uPlot.rangeLog(...limits, 10, false) : uPlot.rangeNum(limits[0] - padding, limits[1] + padding, 0.1, true);
  };
  const hasDots = spec.series.some((entry) => entry.dots) && !spec.logX;
  let styleIndex = 0;
  const options = {
    width: element.clientWidth,
    height: spec.height,
    padding: [8, 18, 0, spec.heat ? Math.min(measureAxisWidth(null, spec.series.map((entry) => entry.label)), element.clientWidth / 2.5) : null],
    tzDate: (time) => (IS_UTC ? uPlot.tzDate(new Date(time * 1e3), "Etc/UTC") : new Date(time * 1e3)),
    legend: { show: spec.series.length <= 12, markers: { dash: (plot, index) => (plot.series[index].dash?.length ? "dashed" : "solid") } },
    cursor: { y: false, drag: { x: Boolean(element.dataset.chart), y: false }, points: { show: !spec.heat && undefined }, sync: spec.time ? { key: `from ${spec.series[0].x[0]}` } : undefined },
    scales: {
      x: { time: spec.time, distr: spec.logX ? 3 : 1, range: hasDots ? (_, low, high) => uPlot.rangeNum(low, high, 0.05, true) : (_, low, high) => [low, high] },
      y: { distr: spec.logY ? 3 : 1, range: getYRange },
    },
    axes: [
      { ...axis, size: (_, labels) => (spec.time && (IS_UTC || labels?.some((label) => label?.includes("\n"))) ? 36 : 24), space: (_plot, _axis, low, high) => (spec.time && high - low < 200 ? 70 : 45), values: spec.time ? TIME_TICK_FORMATS : formatTicks, label: spec.x || undefined, labelSize: 18, labelFont: axis.font },
      { ...axis, show: !spec.heat, size: measureAxisWidth, space: 26, values: formatTicks, grid: spec.logY ? decadeGrid : axis.grid },
    ],
    series: [
      { label: spec.time ? (IS_UTC ? "UTC" : "time") : spec.x || "x", class: "x-value", value: spec.time ? "{YYYY}-{MM}-{DD} {HH}:{mm}:{ss}" : (_, x) => formatNumber(x) },
      ...spec.series.map((entry) => buildSeriesOptions(entry, entry.tone ? 0 : styleIndex++, spec)),
    ],
    bands: spec.series.flatMap((entry, index) => (entry.edge === "high" ? [{ series: [index + 1, index], fill: `${getColour(entry.tone)}30` }] : [])),
    hooks: { draw: [(plot) => drawOverlays(plot, spec)] },
  };
  const plot = new uPlot(options, buildPlotData(spec), element);
  // On hover the legend grows to show values, so the height is fixed to prevent a layout shift.
  element.onmouseenter = () => (element.style.height = `${element.offsetHeight}px`);
  element.onmouseleave = () => element.removeAttribute("style");
  element.classList.toggle("heat-map", Boolean(spec.heat));
  new ResizeObserver(() => plot.setSize({ width: element.clientWidth, height: spec.height })).observe(element);
  Object.assign(element, { plot, spec });
}

for (const element of document.querySelectorAll("[data-chart]")) drawChart(element, JSON.parse(element.dataset.chart));
