// Applies the server's updates to the page, and submits its action forms. The server renders all of the HTML.

const FRAME_TIMEOUT_MS = 6000;
const RECONNECT_DELAY_MS = 1000;
const SUCCESS_REPLY_MS = 3000;
const FAILURE_REPLY_MS = 12000;
const TIME_FORMAT = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const DATE_FORMAT = new Intl.DateTimeFormat([], { dateStyle: "medium" });
const mainElement = document.querySelector("main");
const disconnectedBanner = document.getElementById("disconnected");
const replyElement = document.getElementById("reply");
let lastFrameTime = new Date();
let frameTimer;
let replyTimer;

function localiseTimes(root) {
  for (const element of root.querySelectorAll("time")) {
    const time = new Date(element.dateTime);
    const isToday = time.toDateString() === new Date().toDateString();
    element.textContent = isToday ? TIME_FORMAT.format(time) : `${DATE_FORMAT.format(time)} ${TIME_FORMAT.format(time)}`;
  }
}

// Makes the children of `parent` equal those of `source`. Only differences are applied, which preserves focus, typed
// text and open panels.
function patchChildren(parent, source) {
  const childrenById = new Map([...parent.children].filter((child) => child.id).map((child) => [child.id, child]));
  const sourceIds = new Set([...source.children].map((child) => child.id));
  for (const [id, child] of childrenById) if (!sourceIds.has(id)) child.remove();
  let cursor = parent.firstChild;
  for (const node of [...source.childNodes]) {
    // A button is never reused for another action, because the operator may be about to press it.
    const isReusable =
      cursor && !cursor.id && cursor.nodeName === node.nodeName && cursor.getAttribute?.("value") === node.getAttribute?.("value");
    const existing = node.id ? childrenById.get(node.id) : isReusable ? cursor : null;
    if (existing !== cursor || !existing) parent.insertBefore(existing ?? node, cursor);
    else cursor = cursor.nextSibling;
    if (!existing || existing.isEqualNode(node) || existing.classList?.contains("chart")) continue;
    if (existing.attributes) {
      patchAttributes(existing, node);
      patchChildren(existing, node);
    } else {
      existing.data = node.data;
    }
  }
  while (cursor?.nextSibling) cursor.nextSibling.remove();
  cursor?.remove();
}

function patchAttributes(element, source) {
  for (const name of new Set([...element.getAttributeNames(), ...source.getAttributeNames()])) {
    if (source.hasAttribute(name)) element.setAttribute(name, source.getAttribute(name));
    else if (name !== "open") element.removeAttribute(name);
  }
}

// A line of `spec` that has `from` holds only its new points. The existing points from that x value on are retained.
function updateChart(element, spec) {
  if (!element.plot) return drawChart(element, spec);
  for (const [lineIndex, line] of spec.series.entries()) {
    const { x, y } = element.spec.series[lineIndex];
    const isRetained = (_, index) => x[index] >= line.from && x[index] < line.x[0];
    if (line.from != null) Object.assign(line, { x: x.filter(isRetained).concat(line.x), y: y.filter(isRetained).concat(line.y) });
  }
  Object.assign(element.spec, spec);
  if (!document.hidden) element.plot.setData(buildPlotData(spec));
}

function connectWebSocket() {
  const socket = new WebSocket(location.href.split("#")[0].replace("http", "ws"));
  const handleDisconnect = () => {
    clearTimeout(frameTimer);
    socket.onclose = null;
    socket.onmessage = null;
    socket.close();
    if (disconnectedBanner.hidden) {
      const since = TIME_FORMAT.format(lastFrameTime);
      disconnectedBanner.textContent = `? No connection to the dashboard since ${since}. Nothing below is current.`;
    }
    disconnectedBanner.hidden = false;
    document.title = "? No connection · steadfuse";
    setTimeout(connectWebSocket, RECONNECT_DELAY_MS);
  };
  socket.onclose = handleDisconnect;
  frameTimer = setTimeout(handleDisconnect, FRAME_TIMEOUT_MS);
  socket.onmessage = ({ data }) => {
    const frame = JSON.parse(data);
    if (frame.page_version !== document.body.dataset.pageVersion) return location.reload();
    if (frame.html !== null) {
      const template = document.createElement("template");
      template.innerHTML = frame.html;
      localiseTimes(template.content);
      patchChildren(mainElement, template.content);
    }
    mainElement.querySelectorAll(".chart").forEach((element, index) => updateChart(element, frame.charts[index]));
    clearTimeout(frameTimer);
    disconnectedBanner.hidden = true;
    document.title = `${frame.title} · steadfuse`;
    lastFrameTime = new Date();
    frameTimer = setTimeout(handleDisconnect, FRAME_TIMEOUT_MS);
    socket.send("next");
  };
}

async function submitAction(event) {
  const form = event.target;
  const confirmation = event.submitter?.dataset.confirm;
  if (!form.classList.contains("action")) return;
  event.preventDefault();
  const fields = Object.fromEntries(new FormData(form, event.submitter));
  for (const { name, value } of form.querySelectorAll("[type=datetime-local]")) fields[name] = new Date(value).toISOString();
  const body = JSON.stringify(fields);
  const label = event.submitter.textContent;
  if (confirmation && !confirm(confirmation)) return;
  const response = await fetch("act", { method: "POST", headers: { "Content-Type": "application/json" }, body }).catch(() => null);
  replyElement.textContent = response ? `${label}: ${await response.text()}` : `${label}: The dashboard cannot be reached.`;
  replyElement.className = response?.ok ? "" : "bad";
  clearTimeout(replyTimer);
  replyTimer = setTimeout(() => (replyElement.textContent = ""), response?.ok ? SUCCESS_REPLY_MS : FAILURE_REPLY_MS);
  if (response?.ok) for (const field of form.querySelectorAll("[name=note], [name=value], [name=output]")) field.value = "";
}

localiseTimes(document);
document.getElementById("zone").textContent = TIME_FORMAT.resolvedOptions().timeZone;
document.addEventListener("submit", submitAction);
if (document.body.dataset.pageVersion) connectWebSocket();
