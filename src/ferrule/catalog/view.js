// The body of a function that runs first in every view. `embedded` holds a resource's contents, or null,
// and `displayModes` the modes that the view declares.
const root = document.documentElement;
const waiting = new Map();
const listeners = { input: [], result: [], context: [] };
const latest = {};
let lastId = 0;

const post = (message) => parent.postMessage({ jsonrpc: "2.0", ...message }, "*");
const notify = (method, params) => post({ method, params });
const request = (method, params) =>
  new Promise((resolve, reject) => {
    waiting.set(++lastId, { resolve, reject });
    post({ id: lastId, method, params });
  });

// Listeners run once the page is parsed, and a late one still gets the latest value.
const parsed = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));
const deliver = (listener, values) => parsed.then(() => listener(...values));
const emit = (name, ...values) => {
  latest[name] = values;
  for (const listener of listeners[name]) deliver(listener, values);
};
const on = (name) => (listener) => {
  listeners[name].push(listener);
  if (latest[name]) deliver(listener, latest[name]);
};

const textOf = (result) =>
  (result.content ?? []).flatMap((block) => (block.type === "text" ? [block.text] : [])).join("\n");

function dataOf(result) {
  const data = result.structuredContent;
  if (data === undefined) return textOf(result);
  // A 2025 host gets {result: value} for what is not an object. The text is still the bare value.
  const maybeWrapped = data !== null && Object.keys(data).join() === "result";
  return maybeWrapped && !/^\{\s*"result"\s*:/.test(textOf(result)) ? data.result : data;
}

function contentOf({ contents: [item] }) {
  if (item?.blob !== undefined) return `data:${item.mimeType};base64,${item.blob}`;
  return /[/+]json\s*(;|$)/i.test(item?.mimeType) ? JSON.parse(item.text) : item?.text;
}

function adopt(changes) {
  const context = { ...latest.context?.[0], ...changes };
  if (context.theme) root.dataset.theme = root.style.colorScheme = context.theme;
  for (const [name, value] of Object.entries(context.styles?.variables ?? {})) {
    if (value) root.style.setProperty(name, value);
  }
  if (changes.styles?.css?.fonts) {
    document.head.append(Object.assign(document.createElement("style"), { textContent: changes.styles.css.fonts }));
  }
  emit("context", context);
}

function reportSize() {
  // The page is as tall as its frame unless told otherwise, and then it could never shrink.
  const declared = root.style.height;
  root.style.height = "max-content";
  const height = Math.ceil(root.getBoundingClientRect().height);
  root.style.height = declared;
  if (height !== latest.height) notify("ui/notifications/size-changed", { height: (latest.height = height) });
}

addEventListener("message", ({ source, data: message }) => {
  if (source !== parent || message?.jsonrpc !== "2.0") return;
  const { id, method, params, result, error } = message;
  if (method === undefined) {
    if (error) waiting.get(id)?.reject(Object.assign(new Error(error.message), { code: error.code }));
    else waiting.get(id)?.resolve(result);
    waiting.delete(id);
  } else if (id !== undefined) {
    const known = method === "ping" || method === "ui/resource-teardown";
    post(known ? { id, result: {} } : { id, error: { code: -32601, message: "Method not found" } });
  } else if (method === "ui/notifications/tool-input") {
    emit("input", params.arguments ?? {});
  } else if (method === "ui/notifications/tool-result") {
    emit("result", dataOf(params), params);
  } else if (method === "ui/notifications/tool-cancelled") {
    const text = params?.reason ?? "Cancelled.";
    emit("result", text, { isError: true, content: [{ type: "text", text }] });
  } else if (method === "ui/notifications/host-context-changed") {
    adopt(params);
  }
});

const ready = parsed.then(async () => {
  const appInfo = { name: document.title || "view", version: "1" };
  // Older hosts read the modes here, and newer ones in the resource's _meta.
  const appCapabilities = { availableDisplayModes: displayModes };
  const host = await request("ui/initialize", { appInfo, appCapabilities, protocolVersion: "2026-01-26" });
  adopt(host.hostContext ?? {});
  notify("ui/notifications/initialized", {});
  const observer = new ResizeObserver(reportSize);
  observer.observe(root);
  observer.observe(document.body);
  reportSize();
  return host;
});
const ask = (method, params) => ready.then(() => request(method, params));

window.ferrule = {
  ready,
  onInput: on("input"),
  onResult: on("result"),
  onContext: on("context"),
  request: ask,
  async callTool(name, args = {}) {
    const result = await ask("tools/call", { name, arguments: args });
    if (result.isError) throw new Error(textOf(result));
    return dataOf(result);
  },
  readResource: (uri) => ask("resources/read", { uri }).then(contentOf),
  async requestDisplayMode(mode) {
    await ready;
    const { availableDisplayModes = [], displayMode = "inline" } = latest.context[0];
    // A view may ask only for a mode that both it and the host have declared.
    if (!displayModes.includes(mode) || !availableDisplayModes.includes(mode)) return displayMode;
    const granted = await request("ui/request-display-mode", { mode });
    adopt({ displayMode: granted.mode });
    return granted.mode;
  },
  openLink: (url) => ask("ui/open-link", { url }),
  sendMessage: (text) => ask("ui/message", { role: "user", content: [{ type: "text", text }] }),
};

if (embedded) emit("result", contentOf({ contents: embedded }), { contents: embedded });
