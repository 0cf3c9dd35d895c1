import { listModels } from "./api.js";
import { button, element } from "./dom.js";
import { keep } from "./storage.js";

const RETRY_MS = 2000;
const STRATEGIES = {
  self_speculation: "Verifies its draft, and remasks from the first wrong token.",
  autoregressive: "One token a pass, for comparison.",
  low_confidence: "Reveals the block's most confident masks, an equal share each step.",
  threshold: "Keeps the tokens that reach the threshold, unverified.",
  threshold_dual_cache: "As threshold, but feeds the current block alone. Approximate.",
  threshold_edit: "As threshold, and also overwrites tokens that it has already written.",
  entropy_bound: "Starts from random tokens. Each pass keeps the surest, and draws the rest again.",
  entropy: "Reveals the masks of lowest entropy, anywhere in the answer.",
};

const form = document.getElementById("controls");
const trouble = document.getElementById("trouble");
const drawerButton = document.getElementById("drawer");
const main = document.querySelector("main");
const narrow = matchMedia("(width <= 760px)"); // as in layout.css
const { model, strategy, temperature, threshold, steps, key } = form.elements;
const fields = [...form.querySelectorAll("input, select")];
const nameOf = (field) => field.name || field.id;
// Until the models are known, two lists are empty, and their saved choices wait.
const valueOf = (field) => (field.options?.length === 0 ? saved[nameOf(field)] : field.value);
const saved = keep("controls", () => Object.fromEntries(fields.map((f) => [nameOf(f), valueOf(f)]))) ?? {};
let models = [];
let latestLoad = 0;
let retry = null;
let wantsKey = false;
let wasOpenedForKey = false;

const chosenModel = () => models.find(({ id }) => id === model.value);
export const readsImages = () => Boolean(chosenModel()?.input_modalities?.includes("image"));
export const apiKey = () => key.value.trim();
// The controls stand in a drawer beside the page. On a narrow screen they cover it, as a dialog does.
const isOpen = () => getComputedStyle(form).display !== "none";
const coversPage = () => narrow.matches && isOpen();

/** Says whether the controls are valid, and shows the first that isn't. */
export function checkControls() {
  if (!form.checkValidity()) openDrawer();
  return form.reportValidity();
}

/** Those that are set, by their names in the API. */
export function readControls() {
  const set = [...form.elements].filter((field) => field.name && !field.disabled && field.value);
  const read = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
  return Object.fromEntries(set.map((field) => [field.name, read(field)]));
}

function askForKey() {
  wasOpenedForKey ||= !isOpen();
  openDrawer();
  key.focus();
}

export function setUpControls() {
  for (const field of fields) field.value = saved[nameOf(field)] ?? field.value;
  model.addEventListener("change", showModel);
  strategy.addEventListener("change", showStrategy);
  key.addEventListener("change", loadModels);
  for (const field of [temperature, threshold, steps]) field.addEventListener("input", showStrategy);
  addEventListener("tabchange", showStrategy);
  drawerButton.addEventListener("click", flipDrawer);
  narrow.addEventListener("change", () => {
    document.body.classList.remove("drawer-flipped");
    describeDrawer();
  });
  addEventListener("keydown", closeOnEscape, { capture: true });
  describeDrawer();
  loadModels();
}

/** While the server is away, a banner says so, and this tries again by itself. */
export async function loadModels() {
  const load = ++latestLoad;
  clearTimeout(retry);
  const found = await listModels(apiKey()).catch((error) => error);
  if (load !== latestLoad) return;
  trouble.hidden = !(found instanceof Error);
  if (trouble.hidden) {
    models = found;
    offer(model, models.map(({ id }) => id), (id) => id.split("/").at(-1));
    showModel();
    if (wantsKey && isOpen() && (wasOpenedForKey || coversPage())) flipDrawer();
    wantsKey = wasOpenedForKey = false;
    return;
  }
  const text = found.isOutage ? `${found.message} This page reconnects by itself.` : found.message;
  wantsKey = found.status === 401 || (wantsKey && !found.isOutage);
  if (trouble.firstChild?.textContent !== text) { // a screen reader says it once
    trouble.replaceChildren(text, ...(wantsKey ? [button("Enter a key", askForKey)] : []));
  }
  // The focus is only taken from a page that has just opened, and never from a person at work.
  if (wantsKey && load === 1 && document.activeElement === document.body) askForKey();
  if (![401, undefined].includes(found.status)) retry = setTimeout(loadModels, RETRY_MS);
}

function showModel() {
  const chosen = chosenModel();
  const facts = [chosen.family, chosen.runtime, chosen.precision];
  document.getElementById("facts").textContent =
    `${facts.join(" · ")}, with a context of ${chosen.context_length} tokens`;
  model.title = chosen.id;
  offer(strategy, chosen.strategies);
  showStrategy();
  dispatchEvent(new Event("modelchange"));
}

function showStrategy() {
  document.getElementById("about").textContent = STRATEGIES[strategy.value] ?? "";
  const unused = unusedControls();
  for (const label of form.querySelectorAll("label")) {
    const reason = unused[label.control.name];
    label.control.disabled = Boolean(reason);
    label.nextElementSibling?.remove();
    if (reason) label.after(element("small", "", reason));
  }
}

/** Those that would have no effect, each with the reason. */
function unusedControls() {
  const chosen = chosenModel();
  const unused = { ...chosen?.unused_options?.[strategy.value] };
  if (!document.getElementById("json").hidden) unused.remask_threshold ??= "Not with a schema";
  // Besides thinking, Reasoning only sets the defaults of Threshold and Steps.
  const isInfill = !document.getElementById("infill").hidden;
  if (isInfill || !chosen?.supported_features?.includes("reasoning")) {
    const uses = (...names) => names.includes(strategy.value);
    if (uses("self_speculation", "autoregressive")) unused.reasoning_effort ??= "Not when filling in";
    if (uses("threshold", "threshold_dual_cache") && threshold.value) unused.reasoning_effort = "Threshold is set";
    if (uses("low_confidence", "entropy") && steps.value) unused.reasoning_effort = "Steps is set";
  }
  if (temperature.valueAsNumber === 0) {
    unused.top_p = "Not at temperature 0";
    if (strategy.value !== "entropy_bound") unused.seed = unused.top_p; // it starts from noise
  }
  return unused;
}

function offer(select, values, shorten = String) {
  const before = valueOf(select);
  const areDistinct = new Set(values.map(shorten)).size === values.length;
  select.replaceChildren(...values.map((v) => new Option(areDistinct ? shorten(v) : v, v)));
  if (values.includes(before)) select.value = before;
}

function openDrawer() {
  if (!isOpen()) flipDrawer();
}

export function uncoverPage() {
  if (coversPage()) flipDrawer();
}

function closeOnEscape(event) {
  if (event.key !== "Escape" || !coversPage()) return;
  event.stopPropagation(); // or it would stop the answer too
  flipDrawer();
}

function flipDrawer() {
  const hadFocus = form.contains(document.activeElement);
  document.body.classList.toggle("drawer-flipped");
  describeDrawer();
  if (coversPage()) form.focus();
  else if (hadFocus && !isOpen()) drawerButton.focus();
}

function describeDrawer() {
  drawerButton.setAttribute("aria-expanded", isOpen());
  main.inert = coversPage();
}
