// The globals of the classic scripts in ../script/ that the modules use.

type Child = Node | string | false | null | undefined | 0;

declare function highlighted(node: HTMLElement, text: string): HTMLElement;
declare function measureLines(text: string, end: number, lineCount: number): { end: number; remainingLineCount: number };
declare function removeControls(text: string): string;
declare function $(id: string): HTMLElement;
declare function el<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag, className?: string | false, ...children: Child[]
): HTMLElementTagNameMap[Tag];
declare function button(className: string, label: string, onclick: (event: MouseEvent) => void): HTMLButtonElement;
