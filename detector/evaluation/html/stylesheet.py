"""The report's style sheet."""

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330 }
body { max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1 { margin-bottom: 0; overflow-wrap: anywhere }
h2 { margin: 1.8em 0 .2em; border-bottom: 1px solid #d8dde6 }
p { color: #515b6b; margin: .4em 0 .9em; overflow-wrap: anywhere }
figure { margin: 0; min-width: 0 }
figcaption { font-size: 13px; overflow-wrap: anywhere }
svg { display: block; width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .8em; text-align: left }
meter { width: 8em; margin-right: .6em }
.scroll { overflow-x: auto }
.tiles { display: grid; gap: 12px }
.tiles { grid-template-columns: repeat(auto-fill, minmax(min(var(--tile), 100%), 1fr)) }
.metrics { --tile: 150px }
.metrics div { background: #f1f4f9; border-radius: 6px; padding: .5em .8em }
.metrics b { display: block; font-size: 1.5em }
.classes { --tile: 120px }
.classes b { display: block }
.wide { --tile: 420px; gap: 24px }
.pairs { grid-template-columns: 1fr 1fr }
.paired :is(th, td) { padding: 0 .8em; text-align: right; white-space: nowrap }
.paired :is(th, td):first-child { min-width: 8em; text-align: left; white-space: normal; overflow-wrap: anywhere }
.paired th:last-child { text-align: center; font-weight: normal }
.paired tr:nth-child(even) { background: #f1f4f9 }
.paired svg { width: 270px; fill: currentColor }
.inconclusive { color: #7b8494 }
.grid { fill: none; stroke: #d8dde6; stroke-width: .8 }
.marker { stroke: #1c2330; stroke-dasharray: 4 3 }
.chart text { font-size: 11px; fill: currentColor }
polyline { fill: none; stroke: currentColor; stroke-width: 1.8; stroke-linejoin: round }
.series0 { color: #1769c2 } .series1 { color: #c75b00 } .series2 { color: #0b8a63 }
.confusion { font-size: 12px }
.confusion th { font-weight: normal; text-align: right; padding: 0 .5em; white-space: nowrap }
.confusion tr:first-child th { vertical-align: bottom; text-align: center; padding: .5em 0 }
.confusion span { writing-mode: vertical-rl; rotate: 180deg }
.confusion td { min-width: 30px; height: 24px; padding: 0; text-align: center; border: 1px solid #e6e9ef }
.diagonal { background: rgb(23 105 194 / calc(var(--fraction) * .65)) }
.off-diagonal { background: rgb(230 110 0 / calc(var(--fraction) * .65)) }
.blank { fill: #59616e }
g rect { fill: none; stroke: currentColor; stroke-width: 2; pointer-events: all }
g path { stroke: currentColor; stroke-linecap: round; vector-effect: non-scaling-stroke }
g path + rect { stroke-width: 1; stroke-opacity: .6 }
.segm path { fill: currentColor; fill-opacity: .2; fill-rule: evenodd; stroke-width: 1.5 }
.segm g:not(:hover) path + rect { stroke: none }
.keypoints path { fill: none; stroke-width: 2.5 }
g text { font-size: 14px; fill: currentColor; stroke: #000; stroke-width: 3; paint-order: stroke }
g.small:not(:hover) text { display: none }
.true-positive { color: #4fd6ff } .false-positive { color: #ff6b81 } .false-negative { color: #ffd93b }
.false-negative rect { stroke-dasharray: 6 3 }
p b { background: #1c2330; padding: .1em .5em; margin-right: .4em; border-radius: 4px }
"""
