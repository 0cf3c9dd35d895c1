/** Strings among the children become text nodes, so that nothing is ever read as markup. */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** Keeps a growing sheet's end in view, until the reader scrolls up. Returns a way to resume. */
export function followEnd(scroller) {
  let isFollowing = false;
  let lastTop = 0;
  scroller.addEventListener("scroll", () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - clientHeight - scrollTop < 8) isFollowing = true;
    else if (scrollTop < lastTop) isFollowing = false;
    lastTop = scrollTop;
  });
  new ResizeObserver(() => {
    if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  }).observe(scroller.firstElementChild);
  return () => {
    isFollowing = true;
  };
}
