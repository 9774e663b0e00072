<mediawiki>
  <page>
    <title>Tide</title>
    <ns>0</ns>
    <revision>
      <text xml:space="preserve">A '''tide''' is the daily rise &amp; fall of the [[sea]].&lt;ref&gt;Any almanac.&lt;/ref&gt;</text>
    </revision>
  </page>
  <page>
    <title>Tides</title>
    <ns>0</ns>
    <redirect title="Tide" />
    <revision>
      <text xml:space="preserve">#REDIRECT [[Tide]]</text>
    </revision>
  </page>
  <page>
    <title>Talk:Tide</title>
    <ns>1</ns>
    <revision>
      <text xml:space="preserve">Should this mention lakes?</text>
    </revision>
  </page>
  <page>
    <title>Compost</title>
    <ns>0</ns>
    <revision>
      <text xml:space="preserve">'''Compost''' is what worms and fungi make of dead plants.</text>
    </revision>
  </page>
</mediawiki>
