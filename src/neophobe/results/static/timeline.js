// Draws one track for each detector on a shared time axis. `onEventClick` receives an event's index.
function createTimeline(canvas, { tracks: encodedTracks, events, gaps, segments }, onEventClick) {
  const LABEL_HEIGHT = 24, CURVE_HEIGHT = 76, HEALTH_HEIGHT = 14, SPACING = 8, AXIS_HEIGHT = 20, MIN_RANGE_S = 0.05;
  const THRESHOLD_POSITION = 0.45; // as a fraction of a track's height
  const context = canvas.getContext("2d");
  const minTime = segments[0][0], maxTime = Math.max(segments.at(-1)[1], minTime + MIN_RANGE_S);
  let [from, to] = [minTime, maxTime];
  let width = 0, pointer = null, dragStartX = null;

  const tracks = encodedTracks.map(({ detector, stream, deltas, scores, crossings }) => {
    let totalMs = 0;
    const sortedDeltas = Float64Array.from(deltas).sort();
    return {
      detector,
      stream,
      crossings,
      times: deltas.map((delta) => (totalMs += delta) / 1000),
      scores: scores.map((score) => score / 1000),
      top: scores.reduce((a, b) => Math.max(a, b), 2000) / 1000,
      maxGap: Math.max(0.5, (5 * (sortedDeltas[deltas.length >> 1] ?? 0)) / 1000), // seconds; a longer gap interrupts the line
      height: CURVE_HEIGHT,
    };
  });
  const unhealthyStreams = new Set(events.filter(([detector]) => detector === "health").map(([, stream]) => stream));
  for (const [stream] of gaps) unhealthyStreams.add(stream);
  for (const stream of unhealthyStreams.size ? unhealthyStreams : ["all streams are healthy"]) {
    tracks.push({ detector: "health", stream, times: [], height: HEALTH_HEIGHT });
  }
  let height = 0;
  for (const track of tracks) {
    track.y = height + LABEL_HEIGHT;
    height = track.y + track.height + SPACING;
    track.events = events.flatMap(([detector, stream, start, end, peak], index) =>
      detector === track.detector && stream === track.stream ? [{ index, start, end, peak }] : []);
  }
  canvas.style.height = `${height + AXIS_HEIGHT}px`;

  const toX = (time) => ((time - from) / (to - from)) * width;
  const toTime = (x) => from + (x / width) * (to - from);
  const getColor = (name) => getComputedStyle(canvas).getPropertyValue(`--${name}`) || getColor("muted");

  function toY(track, score) {
    const above = (Math.log(score) / Math.log(track.top)) * (0.9 - THRESHOLD_POSITION);
    return track.y + track.height * (1 - (score < 1 ? score * THRESHOLD_POSITION : THRESHOLD_POSITION + above));
  }

  function findRow({ times }, time) { // binary search for the last row at or before `time`, or -1
    let [low, high] = [0, times.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (times[middle] <= time) low = middle + 1;
      else high = middle;
    }
    return low - 1;
  }

  function fillRectangle(color, x, y, w, h, alpha = 1) {
    Object.assign(context, { fillStyle: getColor(color), globalAlpha: alpha });
    context.fillRect(x, y, w, h);
    context.globalAlpha = 1;
  }

  function drawText(text, x, y, color, { align = "left", weight = 400, maxWidth } = {}) {
    const font = `${weight} 12px ${getComputedStyle(canvas).fontFamily}`;
    Object.assign(context, { font, fillStyle: getColor(color), textAlign: align });
    context.fillText(text, x, y, maxWidth);
    return context.measureText(text).width;
  }

  function drawCurve(track) {
    // Rows within one pixel are drawn as a single stroke from their minimum to their maximum.
    const stop = Math.min(findRow(track, to) + 2, track.times.length);
    context.beginPath();
    for (let start = Math.max(findRow(track, from), 0), row = start; row < stop; ) {
      const x = toX(track.times[row]);
      const isConnected = row > start && track.times[row] - track.times[row - 1] <= track.maxGap;
      let [low, high] = [Infinity, 0];
      for (; row < stop && toX(track.times[row]) < x + 1; row++) {
        [low, high] = [Math.min(low, track.scores[row]), Math.max(high, track.scores[row])];
      }
      context[isConnected ? "lineTo" : "moveTo"](x, toY(track, low));
      context.lineTo(x + 0.01, toY(track, high));
    }
    Object.assign(context, { strokeStyle: getColor(track.detector), lineWidth: 1.4, lineJoin: "round", lineCap: "round" });
    context.stroke();
    for (let x = 0; x < width; x += 8) fillRectangle("muted", x, Math.round(toY(track, 1)), 4, 1);
  }

  function drawCrossings(track) {
    Object.assign(context, { strokeStyle: getColor("caution"), lineWidth: 1.6 });
    for (const [time, score] of track.crossings.filter(([time]) => time >= from && time <= to)) {
      context.beginPath();
      context.arc(toX(time), toY(track, score), 4.5, 0, 2 * Math.PI);
      context.stroke();
    }
  }

  function drawTrack(track) {
    for (const [start, end] of segments) {
      fillRectangle("inset", toX(start), track.y, Math.max(toX(end) - toX(start), 1), track.height);
    }
    for (const [stream, start, end] of track.scores ? [] : gaps) {
      if (stream === track.stream) fillRectangle("caution", toX(start), track.y, Math.max(toX(end) - toX(start), 2), track.height, 0.55);
    }
    context.fillStyle = getColor("bad");
    for (const { start, end } of track.events.filter((event) => event.end >= from && event.start <= to)) {
      const [x, w] = [toX(start), Math.max(toX(end) - toX(start), 2)];
      context.globalAlpha = track.scores ? 0.14 : 0.6;
      context.fillRect(x, track.y, w, track.height);
      context.globalAlpha = 1;
      context.fillRect(x, track.y, w, 3);
    }
    const labelWidth = drawText(track.detector, 0, track.y - 7, track.detector, { weight: 600 }) + 8;
    if (track.stream !== track.detector) drawText(track.stream, labelWidth, track.y - 7, "muted", { maxWidth: width - labelWidth - 120 });
    if (!track.scores) return;
    drawCurve(track);
    drawCrossings(track);
    drawText(formatReadout(track), width, track.y - 7, pointer ? "text" : "muted", { align: "right" });
  }

  function formatReadout(track) {
    if (!track.times.length) return "no data";
    if (pointer) {
      const time = toTime(pointer.x), row = findRow(track, time);
      if (row < 0 || time - track.times[row] > track.maxGap) return "no data here";
      return `${track.scores[row].toFixed(2)} at ${track.times[row].toFixed(2)} s`;
    }
    const visibleScores = track.scores.slice(findRow(track, from - 1e-6) + 1, findRow(track, to) + 1);
    return visibleScores.length ? `highest ${visibleScores.reduce((a, b) => Math.max(a, b)).toFixed(2)}` : "no data here";
  }

  function drawAxis() {
    const exactStep = ((to - from) * 70) / width, power = 10 ** Math.floor(Math.log10(exactStep));
    const step = [1, 2, 5, 10].find((factor) => factor * power >= exactStep) * power;
    for (let tick = Math.ceil(from / step); tick * step <= to; tick++) {
      const x = toX(tick * step);
      fillRectangle("border", Math.min(Math.round(x), width - 1), height - SPACING, 1, 6);
      const align = x < 20 ? "left" : x > width - 20 ? "right" : "center";
      drawText(`${+(tick * step).toFixed(3)} s`, x, height + 12, "muted", { align });
    }
  }

  function draw() {
    width = canvas.clientWidth;
    if (!width) return;
    [canvas.width, canvas.height] = [width * devicePixelRatio, (height + AXIS_HEIGHT) * devicePixelRatio];
    context.scale(devicePixelRatio, devicePixelRatio);
    tracks.forEach(drawTrack);
    drawAxis();
    for (const track of pointer ? tracks : []) {
      fillRectangle("text", pointer.x, track.y, 1, track.height, 0.5);
      if (dragStartX !== null) fillRectangle("text", dragStartX, track.y, pointer.x - dragStartX, track.height, 0.12);
    }
    Object.assign(canvas.dataset, { from, to });
  }

  function setRange(start, end) {
    const length = Math.min(Math.max(end - start, MIN_RANGE_S), maxTime - minTime);
    from = Math.min(Math.max(start, minTime), maxTime - length);
    to = from + length;
    draw();
  }

  const zoom = (factor, at = (from + to) / 2) => setRange(at - (at - from) * factor, at + (to - at) * factor);
  const pan = (fraction) => setRange(from + fraction * (to - from), to + fraction * (to - from));

  function findEvent({ x, y }) {
    const track = tracks.find((candidate) => y >= candidate.y && y <= candidate.y + candidate.height);
    const getDistance = ({ start, end, peak }) => Math.max(toX(Math.min(start, peak)) - x, x - toX(end), 0);
    return track?.events.filter((event) => getDistance(event) < 5).sort((a, b) => getDistance(a) - getDistance(b))[0];
  }

  function trackPointer({ offsetX: x, offsetY: y }) {
    pointer = { x, y };
    canvas.style.cursor = findEvent(pointer) ? "pointer" : "crosshair";
    draw();
  }

  canvas.onpointermove = trackPointer;
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    dragStartX = event.offsetX;
  };
  canvas.onpointerup = (event) => {
    const [a, b] = [dragStartX ?? event.offsetX, event.offsetX];
    dragStartX = null;
    trackPointer(event);
    if (Math.abs(a - b) > 5) setRange(toTime(Math.min(a, b)), toTime(Math.max(a, b)));
    else if (findEvent(pointer)) onEventClick(findEvent(pointer).index);
  };
  canvas.onpointerleave = canvas.onpointercancel = () => {
    pointer = dragStartX = null;
    draw();
  };
  canvas.ondblclick = () => setRange(minTime, maxTime);
  canvas.onwheel = (event) => { // a plain wheel still scrolls the page
    if (event.ctrlKey || event.metaKey) zoom(Math.exp(event.deltaY / 200), toTime(event.offsetX));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX / width);
    else return;
    event.preventDefault();
  };
  new ResizeObserver(draw).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").onchange = draw;

  return {
    setRange,
    zoomIn: () => zoom(0.5),
    zoomOut: () => zoom(2),
    panLeft: () => pan(-0.5),
    panRight: () => pan(0.5),
    reset: () => setRange(minTime, maxTime),
  };
}
