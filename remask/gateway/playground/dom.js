/** Strings among the children become text nodes, so that nothing is ever read as markup. */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function button(label, onClick) {
  const made = element("button", "", label);
  made.type = "button";
  made.addEventListener("click", onClick);
  return made;
}

/**
 * Keeps a place in a growing sheet in view, until the reader scrolls away from it.
 * Returns a way to start, which takes a function for that place's distance from the window's top.
 */
export function follower(scroller) {
  let place = null;
  let isFollowing = false;
  let wasTouched = false;
  let lastTop = 0;
  const hiddenPart = () => place() - scroller.getBoundingClientRect().bottom;

  function reveal() {
    if (!isFollowing) return;
    scroller.scrollTop += hiddenPart();
    lastTop = scroller.scrollTop;
  }

  scroller.addEventListener("scroll", () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    // The browser scrolls too, by a line or two, when a dropped draft makes the sheet shorter.
    if (!place || Math.abs(scrollTop - lastTop) < (wasTouched ? 1 : 100)) return;
    const isAtEnd = scrollHeight - clientHeight - scrollTop < 8;
    isFollowing = Math.abs(hiddenPart()) < 8 || (isAtEnd && hiddenPart() > -8);
    lastTop = scrollTop;
  });
  for (const type of ["wheel", "touchmove", "pointerdown", "keydown"]) {
    scroller.addEventListener(type, () => (wasTouched = true), { passive: true });
  }
  const observer = new ResizeObserver(reveal);
  observer.observe(scroller);
  observer.observe(scroller.firstElementChild);
  return (wanted) => {
    place = wanted;
    isFollowing = true;
    wasTouched = false;
    reveal();
  };
}
