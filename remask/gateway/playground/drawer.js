const form = document.getElementById("controls");
const button = document.getElementById("drawer");
const main = document.querySelector("main");
const narrow = matchMedia("(width <= 760px)"); // as in layout.css

const isOpen = () => getComputedStyle(form).display !== "none";
const coversPage = () => narrow.matches && isOpen();

/** The controls stand beside the page. On a narrow screen they cover it, as a dialog does. */
export function setUpDrawer() {
  button.addEventListener("click", flip);
  narrow.addEventListener("change", () => {
    document.body.classList.remove("drawer-flipped");
    describe();
  });
  addEventListener("keydown", closeOnEscape, { capture: true });
  describe();
}

export function openDrawer() {
  if (!isOpen()) flip();
}

export function uncoverPage() {
  if (coversPage()) flip();
}

function closeOnEscape(event) {
  if (event.key !== "Escape" || !coversPage()) return;
  event.stopPropagation(); // or it would stop the answer too
  flip();
}

function flip() {
  const hadFocus = form.contains(document.activeElement);
  document.body.classList.toggle("drawer-flipped");
  describe();
  if (coversPage()) form.focus();
  else if (hadFocus && !isOpen()) button.focus();
}

function describe() {
  button.setAttribute("aria-expanded", isOpen());
  main.inert = coversPage();
}
