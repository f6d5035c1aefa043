// Fetches the page again every two seconds, and swaps in the live regions that have changed.
const regions = () => [...document.querySelectorAll("[data-live]")];
const toggle = document.getElementById("live"), offline = document.getElementById("offline");
const shown = new Map(regions().map((region) => [region.id, region.outerHTML]));
let paused = false;

function inUse(region) {
  const selection = getSelection();
  return (!selection.isCollapsed && selection.containsNode(region, true))
    || region.querySelector("details.confirm[open], textarea:focus, select:focus")
    || [...region.querySelectorAll("textarea")].some((field) => field.value);
}

async function refresh() {
  const response = await fetch(location.href, { redirect: "manual", signal: AbortSignal.timeout(15000) });
  if (response.status >= 500) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const region of regions()) {
    const fresh = page.getElementById(region.id);
    // The session has ended, or the page has become another one.
    if (!fresh) return location.replace(location.pathname + location.search);
    if (fresh.outerHTML === shown.get(region.id) || inUse(region)) continue;
    shown.set(region.id, fresh.outerHTML);
    const focused = document.activeElement.id;
    const opened = [...region.querySelectorAll("details[open]")].map((details) => details.id);
    region.replaceChildren(...fresh.childNodes);
    region.toggleAttribute("data-live", fresh.hasAttribute("data-live"));
    for (const id of opened) document.getElementById(id)?.setAttribute("open", "");
    document.getElementById(focused)?.focus({ preventScroll: true });
  }
}

async function tick() {
  const began = performance.now();
  if (!paused && !document.hidden) offline.hidden = await refresh().then(() => true, () => false);
  // A page that is costly to make is fetched less often.
  schedule(Math.min(10 * (performance.now() - began), 15000));
}

function schedule(delay = 0) {
  toggle.hidden = !regions().length;
  if (!toggle.hidden) setTimeout(tick, Math.max(delay, 2000));
}

toggle.addEventListener("click", () => {
  paused = !paused;
  toggle.textContent = paused ? "Resume updates" : "Pause updates";
  toggle.classList.toggle("paused", paused);
});
schedule();
