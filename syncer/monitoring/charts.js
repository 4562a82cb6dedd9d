// Draws the data in #charts with uPlot: the loss or the reward above, and each learner's lives below.

const charts = {};
let shown, zoom, laneNames;

const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const isKill = (life) => ![null, "left", "finished", "silent", "rollback"].includes(life.cause);
const isNarrow = () => innerWidth < 600;

function nearest(points, time) {
  const distance = (point) => Math.abs(point[0] - time);
  return points.reduce((best, it) => (distance(it) < distance(best) ? it : best), points[0]);
}

function describeLoss(time) {
  const curves = [["training", shown.training], ["held-out", shown.held_out]];
  return curves.filter(([, points]) => points.length).map(([label, points]) => {
    const [, value, step] = nearest(points, time);
    return `${label} ${shown.figure} ${Number(value.toPrecision(6))} at step ${step}`;
  });
}

function describeLane(time, height) {
  const [name, lives] = shown.lanes[Math.round(-height)] ?? [];
  const life = lives?.findLast((it) => it.start <= time);
  if (!life) return name ? [`${name}: not yet in the run`] : [];
  const end = life.cause ? `, until ${clock(life.end)}: ${life.cause}. ${life.why}` : "";
  return [`${name}: joined ${clock(life.start)}${end}`];
}

function clock(time) {
  return new Date(1000 * time).toLocaleString([], { dateStyle: "short", timeStyle: "medium" });
}

function point(chart, describe) {
  const { left, top } = chart.cursor;
  if (left < 0 || !chart.over.matches(":hover")) return;
  const time = chart.posToVal(left, "x");
  const marks = shown.marks.filter(([at]) => Math.abs(chart.valToPos(at, "x") - left) < 8);
  const parts = [clock(time), ...describe(time, chart.posToVal(top, "y")), ...marks.map((it) => it[1])];
  document.getElementById("readout").textContent = parts.join(" · ");
}

function drawMarks({ ctx, bbox, valToPos, scales }, withLabels) {
  ctx.save();
  ctx.strokeStyle = ctx.fillStyle = colour("soft")();
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([4, 4]);
  ctx.textAlign = "right";
  // Each label takes the first line that has room. The readout gives those that find none.
  const lineEnds = Array(4).fill(bbox.left);
  for (const [time, label] of shown.marks) {
    if (time < scales.x.min || time > scales.x.max) continue;
    const x = valToPos(time, "x", true);
    ctx.strokeRect(x, bbox.top, 0, bbox.height);
    const line = lineEnds.findIndex((end) => end < x - ctx.measureText(label).width - 8);
    if (!withLabels || line < 0) continue;
    ctx.fillText(label, x - 4, bbox.top + (8 + 14 * line) * devicePixelRatio);
    lineEnds[line] = x;
  }
  ctx.restore();
}

function create(id, series, describe, yScale, yAxis) {
  const axis = { stroke: colour("soft"), grid: { stroke: colour("rule"), width: 1 }, ticks: { show: false } };
  const setSelect = (chart) => {
    const { left, width } = chart.select;
    if (width) zoom = [left, left + width].map((it) => chart.posToVal(it, "x"));
    chart.setSelect({ width: 0, height: 0 }, false);
    draw();
  };
  const options = {
    width: 300,
    height: 200,
    padding: [10, 16, 0, 0],
    series: [{}, ...series],
    legend: { show: false },
    cursor: { y: false, points: { show: id === "loss" }, drag: { setScale: false } },
    scales: { x: { range: () => zoom ?? shown.span }, y: yScale },
    axes: [{ ...axis, space: 80 }, { ...axis, size: () => (isNarrow() ? 70 : 150), ...yAxis }],
    hooks: {
      draw: [(chart) => drawMarks(chart, id === "loss")],
      setCursor: [(chart) => point(chart, describe)],
      setSelect: [setSelect],
    },
  };
  charts[id]?.destroy();
  charts[id] = new uPlot(options, [[], ...series.map(() => [])], document.getElementById(id));
  charts[id].over.addEventListener("dblclick", () => { zoom = undefined; draw(); });
}

function dots(name, size) {
  return { paths: () => null, points: { show: true, size, stroke: colour(name), fill: colour(name) } };
}

function createLanes() {
  const bar = { stroke: colour("blue"), width: 10, points: { show: false } };
  const short = (name, most) => (name.length > most ? `…${name.slice(1 - most)}` : name);
  create("lanes", [...shown.lanes.flatMap(() => [bar, dots("red", 13)]), dots("red", 0)], describeLane,
    { range: () => [0.5 - Math.max(1, shown.lanes.length), 0.5] },
    {
      splits: () => shown.lanes.map((_, index) => -index),
      filter: (_, splits) => splits,
      values: () => shown.lanes.map(([name]) => short(name, isNarrow() ? 7 : 16)),
    });
}

// Columns of times and values, in which null breaks a line.
function table(points) {
  const unique = [...new Map(points.map(([time, value]) => [time, value]))].sort((a, b) => a[0] - b[0]);
  return [unique.map((it) => it[0]), unique.map((it) => it[1])];
}

function draw() {
  shown = JSON.parse(document.getElementById("charts").value);
  const names = JSON.stringify(shown.lanes.map(([name]) => name));
  if (!charts.loss) {
    const line = { stroke: colour("blue"), width: 1.6, spanGaps: true };
    create("loss", [line, dots("amber", 8), dots("red", 0)], describeLoss, {}, {});
  }
  if (names !== laneNames) createLanes();
  laneNames = names;
  const ends = table(shown.span.map((time) => [time, undefined]));
  const lanes = shown.lanes.flatMap(([, lives], index) => [
    table(lives.flatMap((it) => [[it.start, -index], [it.end, -index], [it.end + 1e-4, null]])),
    table(lives.filter(isKill).map((it) => [it.end, -index])),
  ]);
  const width = document.getElementById("readout").clientWidth;
  charts.loss.setSize({ width, height: 250 });
  charts.lanes.setSize({ width, height: 60 + 22 * Math.max(1, shown.lanes.length) });
  charts.loss.setData(uPlot.join([table(shown.training), table(shown.held_out), ends]));
  charts.lanes.setData(uPlot.join([...lanes, ends]));
}

draw();
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
